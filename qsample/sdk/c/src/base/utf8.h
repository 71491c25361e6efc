/* Checks on UTF-8. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <utf8proc.h>

#define REPLACEMENT "\xEF\xBF\xBD" /* U+FFFD, which bytes decode to that are no character, or only its start */

/* How many of the first bytes are whole, valid characters. */
static inline size_t valid_length(const char *text, size_t length) {
    size_t at = 0;
    for (utf8proc_int32_t character; at < length;) {
        utf8proc_ssize_t size =
            utf8proc_iterate((const uint8_t *)text + at, (utf8proc_ssize_t)(length - at), &character);
        if (size < 0) break;
        at += (size_t)size;
    }
    return at;
}

static inline size_t count_characters(const char *text, size_t length) {
    size_t count = 0;
    for (size_t at = 0; at < length; at++) count += (text[at] & 0xC0) != 0x80;
    return count;
}
