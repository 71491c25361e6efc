/* Cut a text by a pattern. PCRE2 sees one byte for each character, which is the class that the export gave it, so the
 * result does not depend on the version of Unicode that PCRE2 knows. */
#include "encoding.h"

enum { FIRST_LIMIT = 256, HEAP_KIBIBYTES = 1 << 16 };

typedef struct {
    Encoding *encoding;
    size_t index;
    Span text;
    bool is_first;
    size_t start, end; /* of the piece that is being gathered */
    int last_kind;
} Cutter;

/* Set `length` to that of the match at `at`, or to 0 if there is none. */
static bool match_at(Encoding *encoding, const Step *step, Span classes, size_t at, size_t *length) {
    pcre2_set_heap_limit(encoding->limits, HEAP_KIBIBYTES);
    /* PCRE2 does not say how much it backtracked, so a match that needs much is repeated with ever higher limits. */
    for (uint64_t limit = FIRST_LIMIT;; limit *= 4) {
        if (limit > FIRST_LIMIT && !spend(encoding, limit > UINT32_MAX ? UINT64_MAX : limit)) return false;
        pcre2_set_match_limit(encoding->limits, (uint32_t)limit);
        int found = pcre2_match(step->pattern, (PCRE2_SPTR)classes.data, classes.length, at, 0, encoding->match,
                                encoding->limits);
        if (found == PCRE2_ERROR_MATCHLIMIT) continue;
        if (found == PCRE2_ERROR_NOMEMORY) return out_of_memory(encoding->error);
        size_t end = found < 0 ? at : pcre2_get_ovector_pointer(encoding->match)[1];
        *length = end - at;
        return found == PCRE2_ERROR_NOMATCH || (end > at && end <= classes.length) ||
               refuse(encoding->error, QSAMPLE_UNSUPPORTED, "the tokenizer's pattern cannot split this text");
    }
}

static bool finish_piece(Cutter *cutter) {
    size_t start = cutter->start;
    cutter->start = cutter->end;
    Span piece = slice(cutter->text, start, cutter->end);
    return run_steps(cutter->encoding, cutter->index + 1, piece, cutter->is_first && !start);
}

/* Take the next `count` characters, which are a match if `kind` is 1. */
static bool take(Cutter *cutter, const Step *step, size_t count, int kind) {
    if (!count) return true;
    if (!(step->joins >> (2 * cutter->last_kind + kind) & 1) && !finish_piece(cutter)) return false;
    while (count--) next_character(cutter->text, &cutter->end);
    if (step->drops >> kind & 1) cutter->start = cutter->end;
    cutter->last_kind = kind;
    return true;
}

bool run_split(Encoding *encoding, size_t index, Span piece, bool is_first) {
    const Step *step = &encoding->tokenizer->steps[index];
    Bytes *classes = &encoding->buffers[index];
    for (size_t at = 0; at < piece.length;) {
        uint8_t class = class_of(&step->classes, next_character(piece, &at));
        add_bytes(classes, &class, 1);
    }
    if (classes->has_failed) return out_of_memory(encoding->error);

    Cutter cutter = {.encoding = encoding, .index = index, .text = piece, .is_first = is_first};
    size_t done = 0;
    for (size_t at = 0, length = 0; at < classes->length; at += length ? length : 1) {
        if (!match_at(encoding, step, span_of_bytes(classes), at, &length)) return false;
        if (!length) continue;
        if (!take(&cutter, step, at - done, 0) || !take(&cutter, step, length, 1)) return false;
        done = at + length;
    }
    return take(&cutter, step, classes->length - done, 0) && finish_piece(&cutter);
}
