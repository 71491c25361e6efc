/* DRY's sequence breakers. The sampler gets those that are one token, and the host watches for the longer ones. */
#pragma once

#include "parameters.h"
#include "text/tokenizer.h"

/* All zeros has none. */
typedef struct {
    const Tokenizer *tokenizer;
    const char *texts[MAX_BREAKERS];
    size_t text_count;
    Ids ids;         /* the tokens that hold a whole breaker */
    Ids runs;        /* for each breaker that is several ids, its length and then those */
    size_t searched; /* how many tokens have been searched for a long breaker */
    size_t start;    /* the position after the latest that was found */
} Breakers;

/* They point into `parameters`. `tokenizer` may be NULL unless the request's own breakers are text. */
bool read_breakers(Breakers *breakers, const Parameters *parameters, const Tokenizer *tokenizer, int32_t vocab_size,
                   qsample_error *error);
void free_breakers(Breakers *breakers);
/* The position after the latest breaker of several tokens that DRY could reach, or 0. `tokens` only ever grows. */
size_t after_long_breaker(Breakers *breakers, const Ids *tokens);
