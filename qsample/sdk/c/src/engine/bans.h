/* `suppress_tokens`, `bad_words` and `no_repeat_ngram_size`: tokens that may not come next, as in transformers. */
#pragma once

#include "parameters.h"
#include "text/tokenizer.h"

/* All zeros bans nothing. */
typedef struct {
    Ids words; /* for each word, its length and then its ids. A word's last token may not follow the others */
    size_t ngram;
} Bans;

/* `tokenizer` may be NULL unless a bad word is text. */
bool read_bans(Bans *bans, const Parameters *parameters, const Bundle *bundle, const Tokenizer *tokenizer,
               qsample_error *error);
static inline bool has_bans(const Bans *bans) { return bans->words.length || bans->ngram; }
/* Clear in `mask` the ids that may not follow `tokens`. */
void apply_bans(const Bans *bans, const Ids *tokens, uint8_t *mask);
