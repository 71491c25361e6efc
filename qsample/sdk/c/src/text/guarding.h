/* Only a chat template can write special tokens: one that a message spells stays text.
 *
 * While a prompt is put together, the first character of each such spelling is replaced by a guard. */
#pragma once

#include "tokenizer.h"

void add_guarded(const Tokenizer *tokenizer, Span content, Bytes *guarded);

/* Append a guarded prompt's text to `text`, which is empty. If that text spells special tokens other than those of the
 * guarded one, append the offsets of the true ones to `marks`, and return true. */
bool reveal(const Tokenizer *tokenizer, Span guarded, Bytes *text, Ids *marks);
