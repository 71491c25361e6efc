#include <stdlib.h>

#include "encoding.h"

#define TOKENIZER_DATA "tokenizer_table.bin"
#define IDS_ONLY "this bundle takes and gives token ids only"
enum { TOKEN_WIDTH = 3, MOST_PROBES = 32, LONGEST_PROBE = 1024, WORK_PER_BYTE = 256 };

static const char HEADER[12] = {'q', 's', 'a', 'm', 't', 'e', 'x', 't', TABLE_VERSION, 0, 0, 0};

static bool read_parts(Tokenizer *tokenizer, const MappedFile *file, qsample_error *error) {
    const cJSON *table = tokenizer->table;
    if (file->size < sizeof HEADER || memcmp(file->data, HEADER, sizeof HEADER)) return false;
    FOR_EACH(step, member(table, "steps")) {
        if (tokenizer->step_count == MOST_STEPS) return false;
        if (!read_step(file, step, &tokenizer->steps[tokenizer->step_count++], error)) return false;
    }
    tokenizer->stripped_spaces = (size_t)as_integer(member(table, "stripped_spaces"), 0, INT32_MAX, 0);
    return read_model(file, member(table, "model"), &tokenizer->model) &&
           read_array(file, member(table, "specials"), LEXICON_WIDTH, &tokenizer->specials) &&
           read_array(file, member(table, "tokens"), TOKEN_WIDTH, &tokenizer->tokens) &&
           read_array(file, member(table, "first_tokens"), TOKEN_WIDTH, &tokenizer->first_tokens) &&
           tokenizer->first_tokens.count == tokenizer->tokens.count &&
           read_ids(member(table, "before"), &tokenizer->before) && read_ids(member(table, "after"), &tokenizer->after);
}

/* Repeat a text that the export encoded and decoded with the real tokenizer. */
static bool passes(const Tokenizer *tokenizer, const cJSON *probe, qsample_error *error) {
    Span text;
    if (!read_text(member(probe, "text"), &text) || text.length > LONGEST_PROBE) return false;
    Ids ids = {0};
    Bytes decoded = {0};
    bool is_right = encode_prompt(tokenizer, text, &ids, error) && are_ids(&ids, member(probe, "ids"));
    if (is_right) decode_ids(tokenizer, ids.data, ids.length, &decoded);
    if (decoded.has_failed) is_right = out_of_memory(error);
    is_right = is_right && is_string(member(probe, "decoded"), string_of(&decoded));
    free_ids(&ids);
    free_bytes(&decoded);
    return is_right;
}

static bool read_tokenizer(Tokenizer *tokenizer, Bundle *bundle, qsample_error *error) {
    tokenizer->bundle = bundle;
    tokenizer->table = read_table(bundle, TOKENIZER_TABLE, "tokenizer.json", IDS_ONLY, error);
    const MappedFile *file = tokenizer->table ? file_bytes(bundle, TOKENIZER_DATA, error) : NULL;
    if (!file) return false;
    const cJSON *probes = member(tokenizer->table, "probes");
    if (!read_parts(tokenizer, file, error) || cJSON_GetArraySize(probes) > MOST_PROBES) {
        return damaged(bundle, error, TOKENIZER_TABLE " does not describe " TOKENIZER_DATA);
    }
    if (tokenizer->before.has_failed || tokenizer->after.has_failed) return out_of_memory(error);
    FOR_EACH(probe, probes) {
        if (passes(tokenizer, probe, error)) continue;
        return refuse(error, QSAMPLE_UNSUPPORTED, IDS_ONLY ", since this build does not repeat the probes in %s",
                      TOKENIZER_TABLE);
    }
    evict_file_pages(file, 0, file->size);
    return true;
}

Tokenizer *open_tokenizer(Bundle *bundle, qsample_error *error) {
    Tokenizer *tokenizer = new_zeros(1, sizeof *tokenizer, error);
    if (!tokenizer || read_tokenizer(tokenizer, bundle, error)) return tokenizer;
    close_tokenizer(tokenizer);
    return NULL;
}

void close_tokenizer(Tokenizer *tokenizer) {
    if (!tokenizer) return;
    for (size_t at = 0; at < tokenizer->step_count; at++) pcre2_code_free(tokenizer->steps[at].pattern);
    free_ids(&tokenizer->before);
    free_ids(&tokenizer->after);
    cJSON_Delete(tokenizer->table);
    free(tokenizer);
}

bool spend(Encoding *encoding, uint64_t amount) {
    if (amount > encoding->budget) {
        return refuse(encoding->error, QSAMPLE_UNSUPPORTED, "the tokenizer needs too much work for this text");
    }
    encoding->budget -= amount;
    return true;
}

bool encode_marked(const Tokenizer *tokenizer, Span text, const Ids *marks, Ids *ids, qsample_error *error) {
    if (text.length > LONGEST_TEXT) return refuse(error, QSAMPLE_TOO_LONG, "the text has over %d bytes", LONGEST_TEXT);
    Encoding encoding = {.tokenizer = tokenizer, .ids = ids, .marks = marks, .error = error};
    encoding.budget = WORK_PER_BYTE * ((uint64_t)text.length + 1024);
    encoding.match = pcre2_match_data_create(1, NULL);
    encoding.limits = pcre2_match_context_create(NULL);
    size_t start = ids->length;
    bool is_done = encoding.match && encoding.limits ? run_steps(&encoding, 0, text, true) : out_of_memory(error);

    pcre2_match_data_free(encoding.match);
    pcre2_match_context_free(encoding.limits);
    for (size_t at = 0; at < tokenizer->step_count; at++) free_bytes(&encoding.buffers[at]);
    free(encoding.scratch);
    if (ids->has_failed) return out_of_memory(error);
    for (size_t at = start; is_done && at < ids->length; at++) {
        if ((uint32_t)ids->data[at] < MAX_VOCAB) continue;
        return damaged(tokenizer->bundle, error, TOKENIZER_DATA " has an id that no vocabulary has");
    }
    return is_done;
}

bool encode_plain(const Tokenizer *tokenizer, Span text, Ids *ids, qsample_error *error) {
    return encode_marked(tokenizer, text, NULL, ids, error);
}

bool encode_prompt(const Tokenizer *tokenizer, Span text, Ids *ids, qsample_error *error) {
    add_ids(ids, tokenizer->before.data, tokenizer->before.length);
    if (!encode_plain(tokenizer, text, ids, error)) return false;
    add_ids(ids, tokenizer->after.data, tokenizer->after.length);
    return !ids->has_failed || out_of_memory(error);
}
