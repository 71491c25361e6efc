#include "parameters.h"

#include <math.h>
#include <stdio.h>

#include "base/numbers.h"
#include "generated/parameters.h"

enum { SEED_BITS = 52 /* so that a chosen seed survives a JSON parser that has only doubles */ };

const Parameter *parameter_at(size_t index) {
    return index < sizeof PARAMETERS / sizeof *PARAMETERS ? &PARAMETERS[index] : NULL;
}

const Parameter *parameter_named(const char *name) {
    const Parameter *parameter;
    for (size_t at = 0; (parameter = parameter_at(at)) && strcmp(parameter->name, name);) at++;
    return parameter;
}

double number_of(const Parameters *parameters, const char *name) {
    const cJSON *value = value_of(parameters, name);
    return !value ? parameter_named(name)->neutral : cJSON_IsNumber(value) ? value->valuedouble : cJSON_IsTrue(value);
}

bool is_in_use(const Parameters *own, const char *processor) {
    if (!strcmp(processor, "repeat_last_n")) {
        bool is_penalised = number_of(own, "repetition_penalty") != 1 || number_of(own, "presence_penalty") != 0 ||
                            number_of(own, "frequency_penalty") != 0;
        return is_penalised && number_of(own, "repeat_last_n") >= 0;
    }
    if (!strcmp(processor, "dry")) {
        return number_of(own, "dry_multiplier") > 0 && number_of(own, "dry_base") >= 1 &&
               number_of(own, "dry_penalty_last_n") != 0;
    }
    if (!strcmp(processor, "typical_p")) return number_of(own, "typical_p") < 1 && number_of(own, "temperature") > 0;
    if (!strcmp(processor, "top_n_sigma")) return number_of(own, "top_n_sigma") > 0;
    return number_of(own, "xtc_probability") > 0 && number_of(own, "xtc_threshold") <= 0.5;
}

/* Text that is no number or boolean stays a string, which the check then refuses by name. */
static cJSON *scalar_from(const char *text) {
    double number;
    if (read_number(text, &number)) return cJSON_CreateNumber(number);
    if (!strcmp(text, "true") || !strcmp(text, "false")) return cJSON_CreateBool(*text == 't');
    return cJSON_CreateString(text);
}

/* `object` takes over `value`, which may be NULL for want of memory. */
static bool put(cJSON *object, const char *key, cJSON *value, qsample_error *error) {
    cJSON_DeleteItemFromObjectCaseSensitive(object, key);
    if (cJSON_AddItemToObject(object, key, value)) return true;
    cJSON_Delete(value);
    return out_of_memory(error);
}

static bool add_pair(cJSON *pairs, const Parameter *parameter, const char *text, qsample_error *error) {
    const char *sign = strchr(text, '=');
    char key[128];
    if (!sign || sign - text >= (int)sizeof key || cJSON_GetArraySize(pairs) > MAX_LIST) {
        return refuse(error, QSAMPLE_BAD_ARGUMENT, "%s takes up to %d values of the form %s, got \"%.60s\"",
                      parameter->name, MAX_LIST, parameter->kind == BIASES ? "ID=BIAS" : "NAME=NUMBER", text);
    }
    uint64_t id;
    snprintf(key, sizeof key, "%.*s", (int)(sign - text), text);
    if (parameter->kind == BIASES && read_integer(key, &id) && id < MAX_VOCAB) {
        snprintf(key, sizeof key, "%d", (int)id); /* so that one id has one key */
    }
    return put(pairs, key, scalar_from(sign + 1), error);
}

static bool add_given(cJSON *values, const Parameter *parameter, const char *text, qsample_error *error) {
    Kind kind = parameter->kind;
    if (kind == A_NUMBER || kind == AN_INTEGER || kind == A_BOOLEAN || kind == ONLY_IN_PYTHON) {
        return put(values, parameter->name, scalar_from(text), error);
    }
    bool has_pairs = kind == BIASES || kind == SETTINGS;
    if (!member(values, parameter->name) &&
        !put(values, parameter->name, has_pairs ? cJSON_CreateObject() : cJSON_CreateArray(), error)) {
        return false;
    }
    cJSON *list = cJSON_GetObjectItemCaseSensitive(values, parameter->name);
    if (!*text) return true; /* an empty list, in place of the bundle's default */
    if (has_pairs) return add_pair(list, parameter, text, error);
    return cJSON_AddItemToArray(list, kind == TOKEN_IDS ? scalar_from(text) : cJSON_CreateString(text)) ||
           out_of_memory(error);
}

static bool read_given(Parameters *parameters, const qsample_setting *given, int32_t vocab_size, bool *has_seed,
                       qsample_error *error) {
    for (; given && given->name; given++) {
        const Parameter *parameter = parameter_named(given->name);
        if (!parameter) return refuse(error, QSAMPLE_BAD_ARGUMENT, "unknown parameter \"%.60s\"", given->name);
        if (!given->value) continue;
        if (strcmp(given->name, "seed")) {
            if (!add_given(parameters->values, parameter, given->value, error)) return false;
        } else if (!(*has_seed = read_integer(given->value, &parameters->seed))) {
            return refuse(error, QSAMPLE_BAD_ARGUMENT, "seed must be an integer between -2^63 and 2^64 - 1, got %.60s",
                          given->value);
        }
    }
    FOR_EACH(value, parameters->values) {
        if (!check_parameter(parameter_named(value->string), value, vocab_size, error)) return false;
    }
    return true;
}

static bool add_default(Parameters *parameters, const cJSON *value, const Bundle *bundle, qsample_error *error) {
    const Parameter *parameter = parameter_named(value->string);
    qsample_error of_check = {0};
    if (parameter && !parameter->takes_default) return true;
    if (!parameter) refuse(&of_check, QSAMPLE_BAD_BUNDLE, "\"%.60s\" is no sampling parameter", value->string);
    if (!parameter || !check_parameter(parameter, value, bundle->vocab_size, &of_check)) {
        return refuse(error, of_check.code == QSAMPLE_UNSUPPORTED ? of_check.code : QSAMPLE_BAD_BUNDLE,
                      "%.150s/qsample.json, in generation.defaults: %s", string_of(&bundle->folder), of_check.message);
    }
    const char *alone = parameter->kind == STOP_STRINGS ? as_string(value, NULL) : NULL;
    cJSON *copy = alone ? cJSON_CreateStringArray(&alone, 1) : cJSON_Duplicate(value, true);
    return put(parameters->values, parameter->name, copy, error);
}

/* What the caller asked for outranks a default that contradicts it. */
static bool check_lengths(Parameters *parameters, bool has_own_least, bool has_own_most, qsample_error *error) {
    double least = number_of(parameters, "min_tokens"), most = number_of(parameters, "max_tokens");
    if (!(least > most)) return true;
    if (has_own_least == has_own_most) {
        return refuse(error, QSAMPLE_BAD_ARGUMENT, "min_tokens (%.0f) must not exceed max_tokens (%.0f)", least, most);
    }
    return put(parameters->values, has_own_least ? "max_tokens" : "min_tokens",
               cJSON_CreateNumber(has_own_least ? least : most), error);
}

/* For a request that gives none: the bundle's default, or else a fresh one. */
static bool choose_seed(Parameters *parameters, qsample_error *error) {
    if (value_of(parameters, "seed")) {
        double seed = number_of(parameters, "seed");
        if (fabs(seed) >= 0x1p53) return refuse(error, QSAMPLE_UNSUPPORTED, "a default seed must be below 2^53");
        parameters->seed = (uint64_t)(int64_t)seed;
    } else if (random_bytes(&parameters->seed, sizeof parameters->seed)) {
        parameters->seed >>= 64 - SEED_BITS;
    } else {
        return refuse(error, QSAMPLE_RUN_FAILED, "the system has no randomness to choose a seed with. Give one.");
    }
    return true;
}

bool read_parameters(Parameters *parameters, const qsample_setting *given, const Bundle *bundle, qsample_error *error) {
    bool has_seed = false;
    if (!(parameters->values = cJSON_CreateObject())) return out_of_memory(error);
    if (!read_given(parameters, given, bundle->vocab_size, &has_seed, error)) return false;
    bool has_own_least = value_of(parameters, "min_tokens"), has_own_most = value_of(parameters, "max_tokens");
    FOR_EACH(value, member(member(bundle->manifest, "generation"), "defaults")) {
        if (!value->string || cJSON_IsNull(value) || value_of(parameters, value->string)) continue;
        if (!add_default(parameters, value, bundle, error)) return false;
    }
    return (has_seed || choose_seed(parameters, error)) &&
           check_lengths(parameters, has_own_least, has_own_most, error);
}

void free_parameters(Parameters *parameters) { cJSON_Delete(parameters->values); }
