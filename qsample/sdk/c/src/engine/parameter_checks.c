/* Checks of a single parameter's value. An error names the parameter, its range and what was given. */
#include <math.h>
#include <stdio.h>

#include "base/numbers.h"
#include "base/utf8.h"
#include "parameters.h"

#define LARGEST_BIAS 1e6
#define LARGEST_SETTING 3e38 /* a setting is a float32 */

static bool check_number(const char *name, const cJSON *value, bool is_whole, double least, double most,
                         qsample_error *error) {
    const char *what = is_whole ? "an integer" : "a number";
    if (!cJSON_IsNumber(value)) {
        return refuse(error, QSAMPLE_BAD_ARGUMENT, "%s must be %s, got \"%.60s\"", name, what,
                      as_string(value, "something else"));
    }
    double number = value->valuedouble;
    if (number >= least && number <= most && (!is_whole || number == floor(number))) return true;
    if (most == 0x1p63 && number < most) {
        return refuse(error, QSAMPLE_BAD_ARGUMENT, "%s must be %s of at least %g, got %.15g", name, what, least,
                      number);
    }
    return refuse(error, QSAMPLE_BAD_ARGUMENT, "%s must be %s between %.9g and %.9g, got %.15g", name, what, least,
                  most, number);
}

static bool check_count(const char *name, const cJSON *list, bool has_keys, double most, qsample_error *error) {
    if (!(has_keys ? cJSON_IsObject(list) : cJSON_IsArray(list))) {
        return refuse(error, QSAMPLE_BAD_ARGUMENT, "%s must be %s", name, has_keys ? "an object" : "a list");
    }
    return cJSON_GetArraySize(list) <= most ||
           refuse(error, QSAMPLE_BAD_ARGUMENT, "%s may hold at most %.0f entries, got %d", name, most,
                  cJSON_GetArraySize(list));
}

static bool check_ids(const char *name, const cJSON *ids, double most, int32_t vocab_size, qsample_error *error) {
    char what[80];
    snprintf(what, sizeof what, "a token id in %s", name);
    if (!check_count(name, ids, false, most, error)) return false;
    FOR_EACH(id, ids) {
        if (!check_number(what, id, true, 0, vocab_size - 1, error)) return false;
    }
    return true;
}

/* A word's characters or ids, or 0 if it is neither valid text nor a list. */
static size_t length_of(const cJSON *word) {
    if (!cJSON_IsString(word)) return cJSON_IsArray(word) ? (size_t)cJSON_GetArraySize(word) : 0;
    size_t bytes = strlen(word->valuestring);
    return valid_length(word->valuestring, bytes) == bytes ? count_characters(word->valuestring, bytes) : 0;
}

static bool check_word(const Parameter *parameter, const cJSON *word, int32_t vocab_size, qsample_error *error) {
    size_t longest = parameter->kind == BREAKERS ? (size_t)MAX_BREAKER_LENGTH : (size_t)MAX_STRING_LENGTH;
    size_t length = length_of(word);
    if (!length || length > longest || (parameter->kind == STOP_STRINGS && !cJSON_IsString(word))) {
        return refuse(error, QSAMPLE_BAD_ARGUMENT, "each of %s must have 1 to %d characters of UTF-8, got \"%.60s\"",
                      parameter->name, (int)longest, as_string(word, "something else"));
    }
    return cJSON_IsString(word) || check_ids(parameter->name, word, (double)longest, vocab_size, error);
}

static bool check_words(const Parameter *parameter, const cJSON *words, int32_t vocab_size, qsample_error *error) {
    Kind kind = parameter->kind;
    size_t total = 0;
    if (kind == STOP_STRINGS && cJSON_IsString(words)) return check_word(parameter, words, vocab_size, error);
    int most = kind == STOP_STRINGS ? MAX_STOP_STRINGS : kind == BREAKERS ? MAX_BREAKERS : MAX_WORDS;
    if (!check_count(parameter->name, words, false, most, error)) return false;
    FOR_EACH(word, words) {
        if (!check_word(parameter, word, vocab_size, error)) return false;
        total += length_of(word);
    }
    return total <= MAX_WORDS_LENGTH || refuse(error, QSAMPLE_BAD_ARGUMENT, "%s may hold %d characters or ids in all",
                                               parameter->name, MAX_WORDS_LENGTH);
}

static bool check_pairs(const Parameter *parameter, const cJSON *pairs, int32_t vocab_size, qsample_error *error) {
    bool has_ids = parameter->kind == BIASES;
    double largest = has_ids ? LARGEST_BIAS : LARGEST_SETTING;
    if (!check_count(parameter->name, pairs, true, has_ids ? MAX_LIST : MAX_SETTINGS, error)) return false;
    FOR_EACH(pair, pairs) {
        char what[120];
        uint64_t id;
        if (has_ids && !(read_integer(pair->string, &id) && id < (uint64_t)vocab_size)) {
            return refuse(error, QSAMPLE_BAD_ARGUMENT, "token id %.60s in %s is outside the vocabulary (0 to %d)",
                          pair->string, parameter->name, vocab_size - 1);
        }
        snprintf(what, sizeof what, "%s[%.60s]", parameter->name, pair->string);
        if (!check_number(what, pair, false, -largest, largest, error)) return false;
    }
    return true;
}

bool check_parameter(const Parameter *parameter, const cJSON *value, int32_t vocab_size, qsample_error *error) {
    const char *name = parameter->name;
    switch (parameter->kind) {
    case A_NUMBER:
    case AN_INTEGER:
        return check_number(name, value, parameter->kind == AN_INTEGER, parameter->least, parameter->most, error);
    case A_BOOLEAN:
        return cJSON_IsBool(value) || refuse(error, QSAMPLE_BAD_ARGUMENT, "%s must be true or false", name);
    case TOKEN_IDS:
        return check_ids(name, value, parameter->most, vocab_size, error);
    case STOP_STRINGS:
    case WORDS:
    case BREAKERS:
        return check_words(parameter, value, vocab_size, error);
    case BIASES:
    case SETTINGS:
        return check_pairs(parameter, value, vocab_size, error);
    default:
        return (cJSON_IsNumber(value) && value->valuedouble == parameter->neutral) ||
               refuse(error, QSAMPLE_UNSUPPORTED, "%s is only in qsample's Python package, not in the C library", name);
    }
}
