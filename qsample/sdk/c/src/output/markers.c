#include "markers.h"

char mark_of(const Markers *markers, int32_t id) {
    for (int at = 0; at < markers->count; at++) {
        if (markers->ids[at] == id) return (char)(FIRST_MARK + at);
    }
    return 0;
}

static bool add_markers_of(Markers *markers, const char *text, qsample_error *error) {
    Ids ids = {0};
    bool is_read = encode_plain(markers->tokenizer, (Span){text, strlen(text)}, &ids, error);
    for (size_t at = 0; is_read && at < ids.length; at++) {
        if (!is_special(markers->tokenizer, ids.data[at]) || mark_of(markers, ids.data[at])) continue;
        is_read =
            markers->count < MOST_MARKS ||
            refuse(error, QSAMPLE_UNSUPPORTED, "this model's reasoning format has over %d special tokens", MOST_MARKS);
        if (is_read) markers->ids[markers->count++] = ids.data[at];
    }
    free_ids(&ids);
    return is_read;
}

bool find_markers(Markers *markers, const Tokenizer *tokenizer, const ReasoningFormat *format, qsample_error *error) {
    *markers = (Markers){.tokenizer = tokenizer};
    for (size_t at = 0; at < format->answer_count; at++) {
        if (!add_markers_of(markers, format->answers[at], error)) return false;
    }
    return add_markers_of(markers, format->opening, error) && add_markers_of(markers, format->closing, error) &&
           add_markers_of(markers, format->preamble, error);
}

void add_marked(Bytes *out, const Markers *markers, Span text) {
    add_string(out, "");
    for (size_t at = 0, taken; at < text.length; at += taken ? taken : 1) {
        char byte = text.data[at];
        taken = 0;
        for (int index = 0; index < markers->count; index++) {
            Span name = token_bytes(markers->tokenizer, markers->ids[index]);
            if (name.length <= taken || name.length > text.length - at) continue;
            if (!memcmp(text.data + at, name.data, name.length)) byte = (char)(FIRST_MARK + index), taken = name.length;
        }
        if (taken || !is_mark(byte)) add_bytes(out, &byte, 1);
    }
}

void add_unmarked(Bytes *out, const Markers *markers, const Bytes *text, bool shows_names) {
    for (const char *byte = text->data; text->length && byte < text->data + text->length; byte++) {
        if (!is_mark(*byte)) {
            add_bytes(out, byte, 1);
        } else if (shows_names) {
            Span name = token_bytes(markers->tokenizer, marked_token(markers, *byte));
            add_bytes(out, name.data, name.length);
        }
    }
}
