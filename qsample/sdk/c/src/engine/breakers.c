#include "breakers.h"

static bool holds_a_text(const Breakers *breakers, int32_t id) {
    Span token = token_bytes(breakers->tokenizer, id);
    const Bytes bytes = {.data = (char *)token.data, .length = token.length};
    for (size_t at = 0; at < breakers->text_count; at++) {
        if (find_string(&bytes, 0, breakers->texts[at]) != NOWHERE) return true;
    }
    return false;
}

bool read_breakers(Breakers *breakers, const Parameters *parameters, const Tokenizer *tokenizer, int32_t vocab_size,
                   qsample_error *error) {
    const cJSON *words = value_of(parameters, "dry_sequence_breakers");
    if (!is_in_use(parameters, "dry")) return true;
    if (!words && tokenizer) *breakers = (Breakers){.texts = {"\n", ":", "\"", "*"}, .text_count = 4};
    breakers->tokenizer = tokenizer;
    FOR_EACH(word, words) {
        Ids *list = cJSON_GetArraySize(word) > 1 ? &breakers->runs : &breakers->ids;
        if (cJSON_IsString(word)) breakers->texts[breakers->text_count++] = word->valuestring;
        if (list == &breakers->runs) add_id(list, cJSON_GetArraySize(word));
        FOR_EACH(id, word) add_id(list, id->valueint);
    }
    for (int32_t id = 0; id < vocab_size && breakers->text_count; id++) {
        if (holds_a_text(breakers, id)) add_id(&breakers->ids, id);
    }
    return !(breakers->ids.has_failed || breakers->runs.has_failed) || out_of_memory(error);
}

void free_breakers(Breakers *breakers) {
    free_ids(&breakers->ids);
    free_ids(&breakers->runs);
}

/* Whether the first `end` tokens end with `text`, the last of them included. */
static bool spell_at_end(const Tokenizer *tokenizer, const int32_t *tokens, size_t end, const char *text) {
    size_t left = strlen(text);
    if (left < 2 || !token_bytes(tokenizer, tokens[end - 1]).length) return false;
    for (size_t least = end > left ? end - left : 0; left && end > least;) {
        Span token = token_bytes(tokenizer, tokens[--end]);
        size_t shared = token.length < left ? token.length : left;
        left -= shared;
        if (shared && memcmp(token.data + token.length - shared, text + left, shared)) return false;
    }
    return !left;
}

static bool ends_a_breaker(const Breakers *breakers, const int32_t *tokens, size_t end) {
    for (size_t at = 0, length; at < breakers->runs.length; at += 1 + length) {
        length = (size_t)breakers->runs.data[at];
        if (ends_with_ids(tokens, end, breakers->runs.data + at + 1, length)) return true;
    }
    for (size_t at = 0; at < breakers->text_count; at++) {
        if (spell_at_end(breakers->tokenizer, tokens, end, breakers->texts[at])) return true;
    }
    return false;
}

size_t after_long_breaker(Breakers *breakers, const Ids *tokens) {
    for (size_t end = tokens->length; end > breakers->searched && end + 2 * MAX_REPEAT > tokens->length; end--) {
        if (!ends_a_breaker(breakers, tokens->data, end)) continue;
        breakers->start = end;
        break;
    }
    breakers->searched = tokens->length;
    return breakers->start;
}
