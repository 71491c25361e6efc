/* Read what comes before a reply's answer, as it arrives: its reasoning and, with some models, a preamble.
 *
 * It takes text with its special tokens marked, and gives the same result however that is split. */
#pragma once

#include "markers.h"

typedef enum { AT_START /* of the reply, or of one of its messages */, IN_REASONING, IN_PREAMBLE, IN_GAP, ENDED } Stage;

typedef struct {
    Markers markers;
    Bytes opening, closing, preamble, *answers; /* the format, marked */
    size_t answer_count;
    Stage stage;
    Bytes held; /* what is not yet known to be reasoning. Once that has ended, the start of the answer */
    bool strips, is_answering, was_closed, has_preamble;
} Thoughts;

/* `thoughts` starts as zeros, and needs `close_thoughts` even after a failure. */
bool open_thoughts(Thoughts *thoughts, const Tokenizer *tokenizer, Turn turn, qsample_error *error);
void close_thoughts(Thoughts *thoughts);

/* Append the reasoning and the preamble that have become certain. Check `held` for a failed allocation. */
void feed_thoughts(Thoughts *thoughts, const Bytes *text, bool is_last, Bytes *reasoning, Bytes *preamble);
/* Whether a stop string, less the space around it, is the end of the reasoning. */
bool is_closing(const Thoughts *thoughts, const char *stop);
/* The mark that ends an answer, or 0. */
char end_of_answer(const Thoughts *thoughts);
/* What has yet to be written to end the reasoning, or "". */
const char *way_out(const Thoughts *thoughts);
