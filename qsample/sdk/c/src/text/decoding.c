/* Token ids to text. */
#include "base/utf8.h"
#include "encoding.h"

enum { IS_KNOWN = 1, IS_SPECIAL = 2, IS_NAMED_AS_BYTE = 4, IS_FALLBACK = 8 }; /* the flags of an id */
enum { LONGEST_DECODED = 1 << 16 };

static uint32_t flags_of(const Tokenizer *tokenizer, int32_t id) {
    return (uint32_t)id < tokenizer->tokens.count ? word_at(&tokenizer->tokens, (size_t)id, 2) : 0;
}

static Span bytes_in(const Array *tokens, int32_t id) {
    Span bytes = (uint32_t)id < tokens->count ? string_at(tokens, (size_t)id) : span_of("");
    return bytes.length <= LONGEST_DECODED ? bytes : span_of("");
}

bool is_special(const Tokenizer *tokenizer, int32_t id) { return flags_of(tokenizer, id) & IS_SPECIAL; }
bool is_byte_token(const Tokenizer *tokenizer, int32_t id) { return flags_of(tokenizer, id) & IS_NAMED_AS_BYTE; }
Span token_bytes(const Tokenizer *tokenizer, int32_t id) { return bytes_in(&tokenizer->tokens, id); }

/* How many bytes one U+FFFD stands for, at the start of bytes that are no character: all that could begin one. */
static size_t broken_length(Span bytes) {
    uint8_t first = (uint8_t)bytes.data[0];
    size_t whole = first < 0xE0 || first > 0xF4 ? 1 : first < 0xF0 ? 3 : 4, length = 1;
    uint8_t least = first == 0xE0 ? 0xA0 : first == 0xF0 ? 0x90 : 0x80;
    uint8_t most = first == 0xED ? 0x9F : first == 0xF4 ? 0x8F : 0xBF;
    for (; length < whole && length < bytes.length; length++, least = 0x80, most = 0xBF) {
        if ((uint8_t)bytes.data[length] < least || (uint8_t)bytes.data[length] > most) break;
    }
    return length;
}

/* Move a run of tokens' bytes to `text`. */
static void finish_run(Bytes *run, bool is_fallback, Bytes *text) {
    Span rest = span_of_bytes(run);
    if (is_fallback && valid_length(rest.data, rest.length) < rest.length) {
        for (; rest.length; rest.length--) add_string(text, REPLACEMENT);
    }
    while (rest.length) {
        size_t valid = valid_length(rest.data, rest.length);
        add_span(text, valid ? slice(rest, 0, valid) : span_of(REPLACEMENT));
        rest = slice_from(rest, valid ? valid : broken_length(rest));
    }
    cut_bytes(run, 0);
}

void decode_ids(const Tokenizer *tokenizer, const int32_t *ids, size_t count, Bytes *text) {
    add_string(text, "");
    size_t start = text->length, stripped = 0;
    Bytes run = {0};
    bool is_first = true, is_fallback = false;
    for (size_t at = 0; at < count; at++) {
        uint32_t flags = flags_of(tokenizer, ids[at]);
        if (!(flags & IS_KNOWN) || flags & IS_SPECIAL) continue;
        if (is_fallback != !!(flags & IS_FALLBACK)) finish_run(&run, is_fallback, text);
        is_fallback = flags & IS_FALLBACK;
        add_span(&run, bytes_in(is_first ? &tokenizer->first_tokens : &tokenizer->tokens, ids[at]));
        is_first = false;
    }
    finish_run(&run, is_fallback, text);
    text->has_failed |= run.has_failed;
    free_bytes(&run);

    while (stripped < tokenizer->stripped_spaces && string_of(text)[start + stripped] == ' ') stripped++;
    if (!stripped) return;
    memmove(text->data + start, text->data + start + stripped, text->length - start - stripped);
    cut_bytes(text, text->length - stripped);
}
