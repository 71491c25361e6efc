/* Check a request against its model, and work out what its steps will need. This runs on the caller's thread. */
#include <math.h>
#include <stdlib.h>

#include "request.h"

static bool has_text_in(const cJSON *words) {
    FOR_EACH(word, words) {
        if (cJSON_IsString(word)) return true;
    }
    return false;
}

/* Refuse a parameter that must read or write text, if the bundle takes only ids. */
static bool check_text(const qsample_request *request, qsample_error *error) {
    const Parameters *own = &request->parameters;
    const qsample_model *model = request->model;
    const cJSON *breakers = value_of(own, "dry_sequence_breakers");
    /* The usual breakers are text. Only a model with no tokenizer at all goes without them. */
    bool breaks_at_text = breakers ? has_text_in(breakers) : has_file(&model->bundle, "tokenizer.json");
    const char *name = has_text_in(value_of(own, "stop"))        ? "stop"
                       : has_text_in(value_of(own, "bad_words")) ? "bad_words"
                       : breaks_at_text && is_in_use(own, "dry") ? "dry_sequence_breakers"
                                                                 : NULL;
    return model->tokenizer || !name ||
           refuse(error, QSAMPLE_UNSUPPORTED, "%s needs text, and %.400s", name, model->without_text.message);
}

static bool check_sizes(qsample_request *request, qsample_error *error) {
    const Backend *backend = request->model->backend;
    const Parameters *own = &request->parameters;
    double prompt = (double)request->prompt_length, top_k = number_of(own, "top_k");
    if (prompt >= backend->max_context) {
        return refuse(error, QSAMPLE_TOO_LONG, "the prompt has %.0f tokens, and prompt and output together must fit in "
                      "the context of %d. Shorten it, or use a larger max_context.", prompt, backend->max_context);
    }
    if (prompt + number_of(own, "min_tokens") > backend->max_context) {
        return refuse(error, QSAMPLE_TOO_LONG, "min_tokens (%.0f) does not fit in the context of %d",
                      number_of(own, "min_tokens"), backend->max_context);
    }
    int64_t valid_ids = as_integer(member(request->model->bundle.manifest, "num_valid"), 1, MAX_VOCAB, MAX_VOCAB);
    if (top_k > backend->max_top_k && top_k < valid_ids) {
        return refuse(error, QSAMPLE_BAD_ARGUMENT, "top_k must be at most %d for this model, got %.0f. Set it lower or "
                      "to 0, or export with a larger --max-top-k.", backend->max_top_k, top_k);
    }
    request->max_length = (size_t)fmin(backend->max_context, prompt + number_of(own, "max_tokens")); /* NaN if unset */
    request->candidate_count = value_of(own, "logprobs") ? (size_t)number_of(own, "logprobs") : 0;
    return true;
}

static bool read_stop_ids(qsample_request *request, qsample_error *error) {
    const Ids *eos = &request->model->bundle.eos_token_ids;
    Ids *ids = &request->stop_ids;
    if (!number_of(&request->parameters, "ignore_eos")) add_ids(ids, eos->data, eos->length);
    FOR_EACH(id, value_of(&request->parameters, "stop_token_ids")) {
        if (!has_id(ids, id->valueint)) add_id(ids, id->valueint);
    }
    return !ids->has_failed || out_of_memory(error);
}

static bool read_budget(qsample_request *request, const Turn *turn, qsample_error *error) {
    const cJSON *tokens = value_of(&request->parameters, "thinking_token_budget");
    if (!tokens) return true;
    if (!turn) return refuse(error, QSAMPLE_UNSUPPORTED, "thinking_token_budget needs a prompt of messages");
    return !turn->reasoning || open_budget(&request->budget, tokens->valueint, request->model->tokenizer, *turn, error);
}

static bool begin_output(qsample_request *request, const Turn *turn, qsample_error *error) {
    const Tokenizer *tokenizer = request->model->tokenizer;
    if (!tokenizer) return true;
    OutputRules rules = {.stop = request->stop,
                         .min_tokens = (int32_t)number_of(&request->parameters, "min_tokens"),
                         .skip_special_tokens = number_of(&request->parameters, "skip_special_tokens"),
                         .turn = turn ? *turn : (Turn){0}};
    FOR_EACH(string, value_of(&request->parameters, "stop")) request->stop[rules.stop_count++] = string->valuestring;
    for (size_t at = 0; at < request->prompt_length && !turn && !rules.continues; at++) {
        rules.continues = !is_special(tokenizer, request->tokens.data[at]);
    }
    return (request->output = open_output(tokenizer, rules, error));
}

static bool check_prompt(qsample_request *request, qsample_error *error) {
    const Bundle *bundle = &request->model->bundle;
    Ids *tokens = &request->tokens;
    if (!tokens->length && bundle->bos_token_id >= 0) add_id(tokens, bundle->bos_token_id);
    if (tokens->has_failed) return out_of_memory(error);
    for (size_t at = 0; at < tokens->length; at++) {
        if (tokens->data[at] >= 0 && tokens->data[at] < bundle->vocab_size) continue;
        return refuse(error, QSAMPLE_BAD_ARGUMENT, "token id %d in the prompt is outside the vocabulary (0 to %d)",
                      tokens->data[at], bundle->vocab_size - 1);
    }
    return (request->prompt_length = tokens->length) ||
           refuse(error, QSAMPLE_BAD_ARGUMENT, "the prompt is empty, and this model has no BOS token to start from");
}

bool prepare_request(qsample_request *request, const qsample_setting *given, const Turn *turn, qsample_error *error) {
    const qsample_model *model = request->model;
    const Parameters *own = &request->parameters;
    return check_prompt(request, error) && read_parameters(&request->parameters, given, &model->bundle, error) &&
           check_sizes(request, error) && check_text(request, error) && read_stop_ids(request, error) &&
           read_bans(&request->bans, own, &model->bundle, model->tokenizer, error) &&
           read_breakers(&request->breakers, own, model->tokenizer, model->bundle.vocab_size, error) &&
           read_budget(request, turn, error) && check_inputs(request, error) && begin_output(request, turn, error);
}

void free_request(qsample_request *request) {
    Bytes *lists[] = {&request->drawn,     &request->candidates, &request->text,
                      &request->reasoning, &request->text_read,  &request->reasoning_read};
    for (size_t at = 0; at < sizeof lists / sizeof *lists; at++) free_bytes(lists[at]);
    free_ids(&request->tokens);
    free_ids(&request->stop_ids);
    free_ids(&request->bans.words);
    free_breakers(&request->breakers);
    close_budget(&request->budget);
    close_output(request->output);
    free_parameters(&request->parameters);
    free(request);
}
