/* A reasoning format's special tokens, each read as one byte that no UTF-8 holds, so that no text can imitate it. */
#pragma once

#include "text/chat.h"

enum { FIRST_MARK = 0xF5, MOST_MARKS = 0x100 - FIRST_MARK };

/* All zeros has no marks. */
typedef struct {
    const Tokenizer *tokenizer;
    int32_t ids[MOST_MARKS];
    int count;
} Markers;

static inline bool is_mark(char byte) { return (uint8_t)byte >= FIRST_MARK; }
static inline int32_t marked_token(const Markers *markers, char mark) {
    return markers->ids[(uint8_t)mark - FIRST_MARK];
}

bool find_markers(Markers *markers, const Tokenizer *tokenizer, const ReasoningFormat *format, qsample_error *error);
/* A token's mark, or 0. */
char mark_of(const Markers *markers, int32_t id);
/* Append `text` with the names of the marked tokens replaced by their marks. */
void add_marked(Bytes *out, const Markers *markers, Span text);
/* Append `text` with its marks replaced by their names, or by nothing. */
void add_unmarked(Bytes *out, const Markers *markers, const Bytes *text, bool shows_names);
