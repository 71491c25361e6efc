/* The steps before the model: find added tokens, rewrite the text between them, and cut it into words. */
#include "encoding.h"

enum { LONGEST_PATTERN = 1 << 15, LONGEST_REPLACEMENT = 64 };

static bool read_pattern(const cJSON *json, Step *step, qsample_error *error) {
    Span pattern;
    if (!read_text(json, &pattern) || pattern.length > LONGEST_PATTERN) return false;
    int code;
    PCRE2_SIZE offset;
    uint32_t options = PCRE2_ANCHORED | PCRE2_NEVER_UTF | PCRE2_NEVER_UCP | PCRE2_NEVER_BACKSLASH_C;
    step->pattern = pcre2_compile((PCRE2_SPTR)pattern.data, pattern.length, options, &code, &offset, NULL);
    return step->pattern || (code == PCRE2_ERROR_HEAP_FAILED && out_of_memory(error));
}

static bool read_replacement(const cJSON *json, Span *text) {
    return read_text(json, text) && text->length <= LONGEST_REPLACEMENT;
}

bool read_step(const MappedFile *file, const cJSON *json, Step *step, qsample_error *error) {
    const cJSON *kind = member(json, "kind");
    bool has_classes = read_array(file, member(json, "classes"), CLASSES_WIDTH, &step->classes);
    if (is_string(kind, "added")) {
        step->kind = ADDED;
        return has_classes && read_array(file, member(json, "tokens"), LEXICON_WIDTH, &step->tokens);
    }
    if (is_string(kind, "normalize")) {
        const char *form = as_string(member(json, "form"), "");
        step->kind = NORMALIZE;
        step->form = UTF8PROC_STABLE | (strchr(form, 'C') ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                     (strchr(form, 'K') ? UTF8PROC_COMPAT : 0);
        return has_classes;
    }
    if (is_string(kind, "prepend")) {
        step->kind = PREPEND;
        step->unless_there = cJSON_IsTrue(member(json, "unless_there"));
        step->only_first = cJSON_IsTrue(member(json, "only_first"));
        return read_replacement(member(json, "text"), &step->text);
    }
    if (is_string(kind, "replace")) {
        step->kind = REPLACE;
        return read_replacement(member(json, "old"), &step->old) && step->old.length &&
               read_replacement(member(json, "text"), &step->text);
    }
    if (is_string(kind, "split")) {
        step->kind = SPLIT;
        step->joins = (int)as_integer(member(json, "joins"), 0, 15, 0);
        step->drops = (int)as_integer(member(json, "drops"), 0, 3, 0);
        return has_classes && read_pattern(member(json, "pattern"), step, error);
    }
    step->kind = BYTES;
    return is_string(kind, "bytes");
}

static bool touches_word(const Step *step, Span text, size_t start, size_t end) {
    return (start && class_of(&step->classes, previous_character(text, &start))) ||
           (end < text.length && class_of(&step->classes, next_character(text, &end)));
}

/* Find the longest added token that a text begins with, of those that are not special. */
static bool longest_ordinary(const Step *step, Span text, Entry *longest) {
    Prefixes prefixes = prefixes_of(&step->tokens, text);
    bool is_found = false;
    for (Entry entry; next_prefix(&prefixes, &entry);) {
        if (entry.flags & SPECIAL) continue;
        *longest = entry;
        is_found = true;
    }
    return is_found;
}

static bool run_added(Encoding *encoding, size_t index, Span text, bool is_first) {
    const Step *step = &encoding->tokenizer->steps[index];
    const Ids *marks = encoding->marks;
    size_t done = 0, mark = 0, mark_count = marks && !index ? marks->length : 0; /* they are offsets into the whole */
    for (size_t at = 0; at < text.length;) {
        while (mark < mark_count && (size_t)marks->data[mark] < at) mark++;
        size_t next_mark = mark < mark_count ? (size_t)marks->data[mark] : text.length;
        Entry token;
        bool is_found = !marks            ? longest_prefix(&step->tokens, slice_from(text, at), &token)
                        : at == next_mark ? longest_prefix(&encoding->tokenizer->specials, slice_from(text, at), &token)
                                          : longest_ordinary(step, slice(text, at, next_mark), &token);
        size_t start = at;
        at += is_found ? token.text.length : 1;
        if (!is_found || (token.flags & SINGLE_WORD && touches_word(step, text, start, at))) continue;

        Span before = slice(text, done, start > done ? start : done);
        if (token.flags & STRIPS_LEFT) before = strip_right(before, is_white_space);
        if (!run_steps(encoding, index + 1, before, is_first && !done)) return false;
        add_id(encoding->ids, token.id);
        /* The search goes on within the white space that a token strips, as that of `tokenizers` does. */
        Span rest = slice_from(text, at);
        done = text.length - (token.flags & STRIPS_RIGHT ? strip_left(rest, is_white_space) : rest).length;
        if (!spend(encoding, done - at)) return false;
    }
    return run_steps(encoding, index + 1, slice_from(text, done), is_first && !done);
}

static void add_replaced(const Step *step, Span text, Bytes *replaced) {
    size_t done = 0;
    for (size_t at = 0; at < text.length && replaced->length <= 4 * (size_t)LONGEST_TEXT; at++) {
        if (at < done || text.data[at] != step->old.data[0] || !starts_with(slice_from(text, at), step->old)) continue;
        add_span(replaced, slice(text, done, at));
        add_span(replaced, step->text);
        done = at + step->old.length;
    }
    add_span(replaced, slice_from(text, done));
}

/* Byte-level BPE names a printable byte by its own character, and the others by the characters from 256 on. */
static int32_t character_of_byte(uint8_t byte) {
    return byte <= ' ' ? 256 + byte : byte >= 0x7F && byte <= 0xA0 ? 289 + byte - 0x7F : byte == 0xAD ? 323 : byte;
}

bool run_steps(Encoding *encoding, size_t index, Span piece, bool is_first) {
    if (!piece.length) return true;
    if (index == encoding->tokenizer->step_count) return encode_word(encoding, piece);
    const Step *step = &encoding->tokenizer->steps[index];
    Bytes *rewritten = &encoding->buffers[index];
    cut_bytes(rewritten, 0);
    switch (step->kind) {
    case ADDED: return run_added(encoding, index, piece, is_first);
    case SPLIT: return run_split(encoding, index, piece, is_first);
    case NORMALIZE:
        if (!add_normalized(step, piece, rewritten, encoding->error)) return false;
        break;
    case PREPEND:
        if ((is_first || !step->only_first) && !(step->unless_there && starts_with(piece, step->text))) {
            add_span(rewritten, step->text);
        }
        add_span(rewritten, piece);
        break;
    case REPLACE: add_replaced(step, piece, rewritten); break;
    case BYTES:
        for (size_t at = 0; at < piece.length; at++) {
            add_character(rewritten, character_of_byte((uint8_t)piece.data[at]));
        }
        break;
    }
    if (rewritten->has_failed) return out_of_memory(encoding->error);
    if (rewritten->length > 4 * (size_t)LONGEST_TEXT) return spend(encoding, UINT64_MAX);
    return spend(encoding, rewritten->length) && run_steps(encoding, index + 1, span_of_bytes(rewritten), is_first);
}
