/* How a request's parameters reach its slot's inputs. */
#include <math.h>

#include "base/numbers.h"
#include "request.h"

/* Refuse a parameter that has an effect, if `input` is missing or has no room for its `count` values. */
static bool needs_input(const Rows *rows, const char *name, const char *input, size_t count, qsample_error *error) {
    const Column *column = column_named(rows, input);
    if (count && !column) {
        return refuse(error, QSAMPLE_UNSUPPORTED, "%s needs the input %s, which this bundle's graph lacks. "
                      "Export it again.", name, input);
    }
    int64_t most = !column ? 0 : column->most ? column->most : column->width;
    return count <= (size_t)most || refuse(error, QSAMPLE_BAD_ARGUMENT, "%s may hold at most %d entries for this "
                                           "bundle, got %d", name, (int)most, (int)count);
}

bool check_inputs(const qsample_request *request, qsample_error *error) {
    const Parameters *own = &request->parameters;
    const Rows *rows = &request->model->backend->rows;
    const Parameter *each;
    for (size_t at = 0; (each = parameter_at(at)); at++) {
        bool is_one_input = each->kind == A_NUMBER || each->kind == AN_INTEGER;
        if (each->processor && is_one_input && is_in_use(own, each->processor) && !column_named(rows, each->name)) {
            return refuse(error, QSAMPLE_UNSUPPORTED,
                          "%s is not in this bundle's graph. Export it with --processor %s.", each->name,
                          each->processor);
        }
    }
    const cJSON *settings = member(member(request->model->bundle.manifest, "processing"), "settings");
    FOR_EACH(setting, value_of(own, "extra")) {
        if (member(settings, setting->string) && column_named(rows, setting->string)) continue;
        return refuse(error, QSAMPLE_BAD_ARGUMENT, "extra has \"%.60s\", which is not a setting of this bundle",
                      setting->string);
    }
    size_t biases = (size_t)cJSON_GetArraySize(value_of(own, "logit_bias"));
    size_t stops = number_of(own, "min_tokens") ? request->stop_ids.length : 0;
    bool is_masked = has_bans(&request->bans) || request->budget.tokenizer;
    return needs_input(rows, "logit_bias", "logit_bias_ids", biases, error) &&
           needs_input(rows, "logit_bias", "logit_bias_values", biases, error) &&
           needs_input(rows, "stop_token_ids", "stop_token_ids", stops, error) &&
           needs_input(rows, "a ban or a budget", "token_masks", is_masked, error) &&
           needs_input(rows, "a ban or a budget", "mask_index", is_masked, error);
}

static bool write_biases(const qsample_request *request, Rows *rows, qsample_error *error) {
    const cJSON *biases = value_of(&request->parameters, "logit_bias");
    Column *ids = column_named(rows, "logit_bias_ids"), *values = column_named(rows, "logit_bias_values");
    int64_t count = cJSON_GetArraySize(biases), at = 0;
    if (!count) return true;
    if (!widen_column(ids, rows->slots, count, error)) return false;
    if (!widen_column(values, rows->slots, count, error)) return false;
    FOR_EACH(bias, biases) {
        uint64_t id;
        read_integer(bias->string, &id);
        set_cell(ids, request->slot, at, (double)id);
        set_cell(values, request->slot, at++, bias->valuedouble);
    }
    return true;
}

/* Only `min_tokens` needs them in the step. */
static bool write_stop_ids(const qsample_request *request, Rows *rows, qsample_error *error) {
    Column *column = column_named(rows, "stop_token_ids");
    int64_t count = number_of(&request->parameters, "min_tokens") ? (int64_t)request->stop_ids.length : 0;
    if (count && !widen_column(column, rows->slots, count, error)) return false;
    for (int64_t at = 0; at < count; at++) set_cell(column, request->slot, at, request->stop_ids.data[at]);
    return true;
}

bool write_parameters(const qsample_request *request, Rows *rows, qsample_error *error) {
    const Parameters *own = &request->parameters;
    int32_t slot = request->slot;
    set_neutral(rows, slot);
    FOR_EACH(value, own->values) {
        if (cJSON_IsNumber(value)) set_input(rows, value->string, slot, value->valuedouble);
    }
    FOR_EACH(setting, value_of(own, "extra")) set_input(rows, setting->string, slot, setting->valuedouble);
    /* Any k from the vocabulary's size on is off, and OpenVINO's integers are inexact above 2^24. */
    set_input(rows, "top_k", slot, fmin(number_of(own, "top_k"), request->model->bundle.vocab_size));
    set_input(rows, "logprobs", slot, value_of(own, "logprobs") != NULL);
    set_input(rows, "prompt_length", slot, (double)request->prompt_length);

    Column *seed = column_named(rows, "seed"), *breakers = column_named(rows, "dry_breakers");
    for (int at = 0; seed && at < 8; at++) set_cell(seed, slot, at, (double)(own->seed >> 8 * at & 0xFF));
    for (size_t at = 0; breakers && at < request->breakers.ids.length; at++) {
        set_cell(breakers, slot, request->breakers.ids.data[at], true);
    }
    return write_biases(request, rows, error) && write_stop_ids(request, rows, error);
}

bool write_constraints(qsample_request *request, Rows *rows, qsample_error *error) {
    int32_t slot = request->slot, vocab_size = request->model->bundle.vocab_size;
    bool must_close = is_due(&request->budget), is_masked = must_close || has_bans(&request->bans);
    set_input(rows, "dry_start", slot, (double)after_long_breaker(&request->breakers, &request->tokens));
    set_input(rows, "mask_index", slot, is_masked ? slot : -1);
    if (!is_masked) return true;

    uint8_t *mask = (uint8_t *)column_named(rows, "token_masks")->data + (size_t)slot * (size_t)vocab_size;
    memset(mask, !must_close, (size_t)vocab_size);
    if (!must_close) apply_bans(&request->bans, &request->tokens, mask); /* no ban may keep the reasoning open */
    return !must_close || allow_way_out(&request->budget, mask, vocab_size, error);
}
