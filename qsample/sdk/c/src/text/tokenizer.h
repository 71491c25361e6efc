/* Text to token ids and back, by the tables that the export compiled from a bundle's tokenizer.
 *
 * Once it is open a tokenizer never changes, so any number of threads may use it at once. */
#pragma once

#include "bundle/bundle.h"

typedef struct Tokenizer Tokenizer;

typedef struct {
    const char *data;
    size_t length;
} Span;

/* If the bundle takes only ids, this fails with QSAMPLE_UNSUPPORTED, and the message says why. */
Tokenizer *open_tokenizer(Bundle *bundle, qsample_error *error);
void close_tokenizer(Tokenizer *tokenizer);

/* These two append to `ids`, and recognise special tokens. `text` is valid UTF-8.
 * A prompt also gets the tokens that the tokenizer puts around a text, such as BOS. */
bool encode_prompt(const Tokenizer *tokenizer, Span text, Ids *ids, qsample_error *error);
bool encode_plain(const Tokenizer *tokenizer, Span text, Ids *ids, qsample_error *error);

/* The rest take any id. One that the tokenizer lacks is not special, and has no name, bytes or text. */

/* Append the text of some ids, without their special tokens. Bytes that are no character become U+FFFD. */
void decode_ids(const Tokenizer *tokenizer, const int32_t *ids, size_t count, Bytes *text);
bool is_special(const Tokenizer *tokenizer, int32_t id);
/* Whether a token stands for one byte, as <0x0A> does. One bad byte spoils the text of a whole run of those. */
bool is_byte_token(const Tokenizer *tokenizer, int32_t id);
/* The bytes that a token adds in the middle of a text, which need not be whole characters, or a special one's name. */
Span token_bytes(const Tokenizer *tokenizer, int32_t id);
