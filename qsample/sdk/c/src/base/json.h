/* Read JSON that may be anyone's. Every function takes NULL, or a value of the wrong type, as an absent one. */
#pragma once

#include <cJSON.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define FOR_EACH(item, list) for (const cJSON *item = (list) ? (list)->child : NULL; item; item = item->next)

/* NULL if the key is absent, or its value is null. */
static inline const cJSON *member(const cJSON *object, const char *key) {
    const cJSON *found = cJSON_IsObject(object) && key ? cJSON_GetObjectItemCaseSensitive(object, key) : NULL;
    return cJSON_IsNull(found) ? NULL : found;
}

static inline const char *as_string(const cJSON *value, const char *otherwise) {
    return cJSON_IsString(value) ? value->valuestring : otherwise;
}

static inline bool is_string(const cJSON *value, const char *string) {
    return cJSON_IsString(value) && !strcmp(value->valuestring, string);
}

/* A whole number from `least` to `most`, which lie within 2^53 of zero. */
static inline int64_t as_integer(const cJSON *value, int64_t least, int64_t most, int64_t otherwise) {
    if (!cJSON_IsNumber(value) || !(value->valuedouble >= least && value->valuedouble <= most)) return otherwise;
    return (int64_t)value->valuedouble == value->valuedouble ? (int64_t)value->valuedouble : otherwise;
}
