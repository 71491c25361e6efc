#include "guarding.h"

#include <stdio.h>

#include "encoding.h"

/* A guard is a byte that UTF-8 never has, and then the character's code point in decimal digits. */
#define GUARD '\xFF'
enum { GUARD_DIGITS = 7 };

static void add_with_guard(Bytes *guarded, Span text) {
    size_t at = 0;
    char guard[16];
    snprintf(guard, sizeof guard, "%c%0*d", GUARD, GUARD_DIGITS, (int)next_character(text, &at));
    add_string(guarded, guard);
    add_span(guarded, slice_from(text, at));
}

/* Move `at` to the next special token, or to the end, and return the token's length. */
static size_t find_special(const Tokenizer *tokenizer, Span text, size_t *at) {
    for (Entry token; *at < text.length; ++*at) {
        if (longest_prefix(&tokenizer->specials, slice_from(text, *at), &token)) return token.text.length;
    }
    return 0;
}

/* Where a text ends with the beginning of a special token, which what follows it might complete. */
static size_t unfinished_token(const Tokenizer *tokenizer, Span text) {
    size_t end = strip_right(text, is_python_space).length;
    for (size_t start = end > LONGEST_TOKEN ? end - LONGEST_TOKEN : 0; start < end; start++) {
        Entry token;
        if (find_longer(&tokenizer->specials, slice(text, start, end), &token) && !(token.flags & BEGINS_AS_WORD)) {
            return start;
        }
    }
    return text.length;
}

void add_guarded(const Tokenizer *tokenizer, Span content, Bytes *guarded) {
    Bytes whole = {0};
    for (size_t at = 0, done = 0; at < content.length; done = at) {
        size_t length = find_special(tokenizer, content, &at);
        add_span(&whole, slice(content, done, at));
        if (length) add_with_guard(&whole, slice(content, at, at + length));
        at += length;
    }
    Span text = span_of_bytes(&whole);
    size_t start = unfinished_token(tokenizer, text);
    add_span(guarded, slice(text, 0, start));
    if (start < text.length) add_with_guard(guarded, slice_from(text, start));
    guarded->has_failed |= whole.has_failed;
    free_bytes(&whole);
}

static void add_revealed(Bytes *text, Span guarded) {
    for (const char *guard; (guard = memchr(guarded.data, GUARD, guarded.length));) {
        size_t start = (size_t)(guard - guarded.data), at = start + 1;
        int32_t character = 0;
        for (; at < guarded.length && at <= start + GUARD_DIGITS; at++) {
            character = 10 * character + (guarded.data[at] & 15);
        }
        add_span(text, slice(guarded, 0, start));
        add_character(text, utf8proc_codepoint_valid(character) ? character : 0xFFFD);
        guarded = slice_from(guarded, at);
    }
    add_span(text, guarded);
}

bool reveal(const Tokenizer *tokenizer, Span guarded, Bytes *text, Ids *marks) {
    Ids lengths = {0};
    for (size_t at = 0, done = 0; at < guarded.length; done = at) {
        size_t length = find_special(tokenizer, guarded, &at);
        add_revealed(text, slice(guarded, done, at));
        if (!length) break;
        add_id(marks, (int32_t)text->length);
        add_id(&lengths, (int32_t)length);
        add_span(text, slice(guarded, at, at + length));
        at += length;
    }
    marks->has_failed |= lengths.has_failed;

    bool is_same = !marks->has_failed;
    size_t count = 0;
    for (size_t at = 0, length; is_same && (length = find_special(tokenizer, span_of_bytes(text), &at)); at += length) {
        is_same = count < marks->length && (size_t)marks->data[count] == at && (size_t)lengths.data[count] == length;
        count++;
    }
    free_ids(&lengths);
    return !is_same || count != marks->length;
}
