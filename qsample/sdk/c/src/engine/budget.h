/* Close a model's reasoning once it has used its `thinking_token_budget`. */
#pragma once

#include "output/thoughts.h"

/* All zeros is no budget. */
typedef struct {
    const Tokenizer *tokenizer;
    Thoughts thoughts;
    int64_t left;
    Bytes begun; /* the first bytes of a character */
} Budget;

bool open_budget(Budget *budget, int64_t tokens, const Tokenizer *tokenizer, Turn turn, qsample_error *error);
void close_budget(Budget *budget);

/* Follow the output's next token. False only if memory has run out. */
bool spend_token(Budget *budget, int32_t id);
/* Whether the next token must be one that ends the reasoning. */
bool is_due(const Budget *budget);
/* If so, set in a mask of zeros the tokens that may come next. */
bool allow_way_out(const Budget *budget, uint8_t *mask, int32_t vocab_size, qsample_error *error);
