/* Slice and scan UTF-8. A byte that is no part of a character counts as one character. */
#pragma once

#include <utf8proc.h>

#include "tokenizer.h"

static inline Span span_of(const char *string) { return (Span){string, strlen(string)}; }
static inline Span span_of_bytes(const Bytes *bytes) { return (Span){string_of(bytes), bytes->length}; }
static inline Span slice(Span text, size_t start, size_t end) { return (Span){text.data + start, end - start}; }
static inline Span slice_from(Span text, size_t start) { return slice(text, start, text.length); }
static inline void add_span(Bytes *bytes, Span text) { add_bytes(bytes, text.data, text.length); }

static inline bool starts_with(Span text, Span start) {
    return start.length <= text.length && !memcmp(text.data, start.data, start.length);
}

static inline bool ends_with(Span text, Span end) {
    return end.length <= text.length && starts_with(slice_from(text, text.length - end.length), end);
}

/* Return the character at `at`, which lies within the text, and move past it. */
static inline int32_t next_character(Span text, size_t *at) {
    const uint8_t *start = (const uint8_t *)text.data + *at;
    utf8proc_int32_t character = *start;
    utf8proc_ssize_t size =
        *start < 0x80 ? 1 : utf8proc_iterate(start, (utf8proc_ssize_t)(text.length - *at), &character);
    *at += size > 0 ? (size_t)size : 1;
    return size > 0 ? character : 0xFFFD;
}

/* Return the character that ends at `at`, which is not 0, and move to its start. */
static inline int32_t previous_character(Span text, size_t *at) {
    size_t start = *at - 1;
    while (start && *at - start < 4 && (text.data[start] & 0xC0) == 0x80) start--;
    size_t end = start;
    int32_t character = next_character(text, &end);
    bool is_whole = end == *at;
    *at = is_whole ? start : *at - 1;
    return is_whole ? character : 0xFFFD;
}

static inline void add_character(Bytes *bytes, int32_t character) {
    utf8proc_uint8_t encoded[4];
    add_bytes(bytes, encoded, (size_t)utf8proc_encode_char(character, encoded));
}

/* Unicode's White_Space, which has been the same since version 6.3. */
static inline bool is_white_space(int32_t c) {
    return (c >= '\t' && c <= '\r') || c == ' ' || c == 0x85 || c == 0xA0 || c == 0x1680 ||
           (c >= 0x2000 && c <= 0x200A) || c == 0x2028 || c == 0x2029 || c == 0x202F || c == 0x205F || c == 0x3000;
}

/* What Python's `strip` removes. */
static inline bool is_python_space(int32_t c) { return is_white_space(c) || (c >= 0x1C && c <= 0x1F); }

static inline Span strip_left(Span text, bool (*is_stripped)(int32_t)) {
    size_t start = 0;
    for (size_t at = 0; at < text.length && is_stripped(next_character(text, &at));) start = at;
    return slice_from(text, start);
}

static inline Span strip_right(Span text, bool (*is_stripped)(int32_t)) {
    size_t end = text.length;
    for (size_t at = end; at && is_stripped(previous_character(text, &at));) end = at;
    return slice(text, 0, end);
}
