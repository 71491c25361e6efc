/* What the three models share: each turns one word into ids. */
#include <stdlib.h>

#include "encoding.h"

enum { MERGE_WIDTH = 4, SCORE_WIDTH = 2 };

bool read_model(const MappedFile *file, const cJSON *json, Model *model) {
    const cJSON *kind = member(json, "kind");
    model->kind = is_string(kind, "pairs") ? PAIRS : is_string(kind, "unigram") ? UNIGRAM : WORDS;
    model->unknown = (int32_t)as_integer(member(json, "unknown"), 0, MAX_VOCAB - 1, -1);
    model->falls_back = cJSON_IsTrue(member(json, "falls_back"));
    model->fuses_unknown = cJSON_IsTrue(member(json, "fuses_unknown"));
    model->takes_whole_words = cJSON_IsTrue(member(json, "takes_whole_words"));
    if (!read_array(file, member(json, "pieces"), LEXICON_WIDTH, &model->pieces)) return false;
    if (model->kind == PAIRS) return read_array(file, member(json, "merges"), MERGE_WIDTH, &model->merges);
    if (model->unknown < 0) return false;
    if (model->kind == WORDS) return is_string(kind, "words");
    return read_array(file, member(json, "scores"), SCORE_WIDTH, &model->scores) && model->scores.count;
}

bool encode_word(Encoding *encoding, Span word) {
    const Model *model = &encoding->tokenizer->model;
    int32_t id = model->takes_whole_words ? find_token(&model->pieces, word) : -1;
    if (id >= 0 || model->kind == WORDS) return add_piece(encoding, id >= 0 ? id : model->unknown, word);
    return model->kind == PAIRS ? encode_by_pairs(encoding, word) : encode_by_unigram(encoding, word);
}

static bool contains(Span text, Span part) {
    for (size_t at = 0; part.length <= LONGEST_TOKEN && at < text.length; at++) {
        if (starts_with(slice_from(text, at), part)) return true;
    }
    return false;
}

bool add_piece(Encoding *encoding, int32_t id, Span text) {
    const Tokenizer *tokenizer = encoding->tokenizer;
    Span name = encoding->marks && is_special(tokenizer, id) ? token_bytes(tokenizer, id) : span_of("");
    if (!name.length || !contains(text, name)) {
        add_id(encoding->ids, id);
        return true;
    }
    /* A model may have special tokens among its own pieces. One that a message spells goes a character at a time. */
    Encoding inner = {.tokenizer = tokenizer, .ids = encoding->ids, .error = encoding->error};
    bool is_done = true;
    for (size_t at = 0, start = 0; is_done && at < name.length; start = at) {
        next_character(name, &at);
        is_done = encode_word(&inner, slice(name, start, at));
    }
    free(inner.scratch);
    return is_done;
}

int32_t byte_token(const Model *model, char byte) {
    static const char DIGITS[] = "0123456789ABCDEF";
    char name[] = {'<', '0', 'x', DIGITS[(uint8_t)byte >> 4], DIGITS[byte & 15], '>'};
    return find_token(&model->pieces, (Span){name, sizeof name});
}

bool can_fall_back(const Model *model, Span text) {
    for (size_t at = 0; model->falls_back && at < text.length; at++) {
        if (byte_token(model, text.data[at]) < 0) return false;
    }
    return model->falls_back;
}

void *scratch(Encoding *encoding, size_t count, size_t size) {
    if (count > encoding->scratch_size / size) {
        free(encoding->scratch);
        encoding->scratch = new_zeros(count, size, encoding->error);
        encoding->scratch_size = encoding->scratch ? count * size : 0;
    }
    return encoding->scratch;
}
