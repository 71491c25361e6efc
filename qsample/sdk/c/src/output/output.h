/* A request's output as text: piece by piece, cut at stop strings, apart from any reasoning, in whole characters. */
#pragma once

#include "text/chat.h"

typedef struct Output Output;

typedef struct {
    const char *const *stop; /* these must outlive the output. Each is valid UTF-8, and not empty */
    size_t stop_count;
    int32_t min_tokens; /* a stop string counts only from this many tokens on */
    bool skip_special_tokens;
    bool continues; /* whether the output continues a text, and so keeps a first space that a decoder would strip */
    Turn turn;      /* all zeros, unless the prompt was a conversation */
} OutputRules;

typedef enum {
    GOES_ON,       /* more tokens may follow */
    IS_STOP_TOKEN, /* it ends the request as a stop id, and adds no text */
    IS_LAST,       /* it ends the request for its length */
    IS_CANCELLED   /* there is no token. Release what was held back, but no part of a character */
} Ending;

Output *open_output(const Tokenizer *tokenizer, OutputRules rules, qsample_error *error);
void close_output(Output *output);

/* Take the next token, and append whatever has become safe to show to `text` and `reasoning`.
 * Sets `is_stopped` if the text ends the request, as a stop string does. False only if memory has run out. */
bool advance_output(Output *output, int32_t id, Ending ending, Bytes *text, Bytes *reasoning, bool *is_stopped);
