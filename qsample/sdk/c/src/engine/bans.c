#include "bans.h"

#include "text/spans.h"

static void add_word(Bans *bans, const Ids *word, const Bundle *bundle) {
    for (size_t at = 0; at < word->length; at++) {
        if (word->data[at] < 0 || word->data[at] >= bundle->vocab_size) return;
    }
    /* An EOS id stays allowed, or the request could never end. */
    if (!word->length || (word->length == 1 && has_id(&bundle->eos_token_ids, *word->data))) return;
    add_id(&bans->words, (int32_t)word->length);
    add_ids(&bans->words, word->data, word->length);
}

/* A word has different tokens after a space, so both forms are banned. */
static bool add_forms(Bans *bans, const char *text, const Bundle *bundle, const Tokenizer *tokenizer,
                      qsample_error *error) {
    Span stripped = strip_left(span_of(text), is_python_space);
    Bytes spaced = {0};
    add_string(&spaced, " ");
    add_span(&spaced, stripped);
    const Span forms[] = {span_of(text), stripped, span_of_bytes(&spaced)};
    bool is_added = !spaced.has_failed || out_of_memory(error);
    for (size_t at = 0; at < sizeof forms / sizeof *forms && is_added; at++) {
        Ids word = {0};
        is_added = encode_plain(tokenizer, forms[at], &word, error);
        if (is_added) add_word(bans, &word, bundle);
        free_ids(&word);
    }
    free_bytes(&spaced);
    return is_added;
}

bool read_bans(Bans *bans, const Parameters *parameters, const Bundle *bundle, const Tokenizer *tokenizer,
               qsample_error *error) {
    bans->ngram = (size_t)number_of(parameters, "no_repeat_ngram_size");
    FOR_EACH(id, value_of(parameters, "suppress_tokens")) add_ids(&bans->words, (int32_t[]){1, id->valueint}, 2);
    FOR_EACH(word, value_of(parameters, "bad_words")) {
        Ids ids = {0};
        if (cJSON_IsString(word) && !add_forms(bans, word->valuestring, bundle, tokenizer, error)) return false;
        FOR_EACH(id, word) add_id(&ids, id->valueint);
        add_word(bans, &ids, bundle);
        bans->words.has_failed |= ids.has_failed;
        free_ids(&ids);
    }
    return !bans->words.has_failed || out_of_memory(error);
}

void apply_bans(const Bans *bans, const Ids *tokens, uint8_t *mask) {
    const int32_t *ids = tokens->data;
    for (size_t at = 0, length; at < bans->words.length; at += 1 + length) {
        const int32_t *word = bans->words.data + at + 1;
        length = (size_t)bans->words.data[at];
        if (ends_with_ids(ids, tokens->length, word, length - 1)) mask[word[length - 1]] = false;
    }
    for (size_t start = 0, n = bans->ngram; n && start + n <= tokens->length; start++) {
        if (ends_with_ids(ids, tokens->length, ids + start, n - 1)) mask[ids[start + n - 1]] = false;
    }
}
