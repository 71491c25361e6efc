/* Unicode normalization, as by the version of Unicode that `tokenizers` knows.
 *
 * utf8proc gets only the characters that `tokenizers` might change or combine. Unicode promises that every later
 * version normalizes those in the same way, and the rest stay as they are. */
#include <stdlib.h>

#include "encoding.h"

enum { MOST_MARKS = 1024 }; /* in a row, since utf8proc sorts them in quadratic time */

static bool check_run(Span run, qsample_error *error) {
    for (size_t at = 0, marks = 0; at < run.length;) {
        int32_t character = next_character(run, &at);
        utf8proc_category_t kind = utf8proc_category(character);
        if (kind == UTF8PROC_CATEGORY_CN) {
            return refuse(error, QSAMPLE_UNSUPPORTED, "utf8proc %s is too old to normalize U+%04X", utf8proc_version(),
                          (unsigned)character);
        }
        bool is_mark = kind == UTF8PROC_CATEGORY_MN || kind == UTF8PROC_CATEGORY_MC || kind == UTF8PROC_CATEGORY_LM;
        marks = is_mark ? marks + 1 : 0;
        if (marks > MOST_MARKS) {
            return refuse(error, QSAMPLE_UNSUPPORTED, "the text has over %d combining marks in a row", MOST_MARKS);
        }
    }
    return true;
}

static bool add_run(const Step *step, Span run, Bytes *normalized, qsample_error *error) {
    size_t plain = 0;
    while (plain < run.length && (uint8_t)run.data[plain] < 0x80) plain++;
    if (plain == run.length) {
        add_span(normalized, run);
        return true;
    }
    if (!check_run(run, error)) return false;
    utf8proc_uint8_t *result = NULL;
    utf8proc_ssize_t length =
        utf8proc_map((const uint8_t *)run.data, (utf8proc_ssize_t)run.length, &result, step->form);
    if (length == UTF8PROC_ERROR_NOMEM) return out_of_memory(error);
    if (length < 0) return refuse(error, QSAMPLE_UNSUPPORTED, "cannot normalize the text: %s", utf8proc_errmsg(length));
    add_bytes(normalized, result, (size_t)length);
    free(result);
    return true;
}

bool add_normalized(const Step *step, Span piece, Bytes *normalized, qsample_error *error) {
    size_t done = 0;
    for (size_t at = 0; at < piece.length;) {
        size_t start = at;
        if (class_of(&step->classes, next_character(piece, &at))) continue;
        if (!add_run(step, slice(piece, done, start), normalized, error)) return false;
        add_span(normalized, slice(piece, start, at));
        done = at;
    }
    return add_run(step, slice_from(piece, done), normalized, error);
}
