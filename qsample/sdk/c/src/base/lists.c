#include "lists.h"

#include <stdlib.h>
#include <string.h>

/* Memory for `needed` items of `size`, in place of `data`, or NULL if there is none. */
static void *with_room(void *data, size_t *capacity, size_t needed, size_t size) {
    if (data && needed <= *capacity) return data;
    if (needed > SIZE_MAX / 4 / size) return NULL;
    size_t larger = 2 * needed + 8;
    if ((data = realloc(data, larger * size))) *capacity = larger;
    return data;
}

void add_bytes(Bytes *bytes, const void *data, size_t length) {
    char *room = with_room(bytes->data, &bytes->capacity, bytes->length + length + 1, 1);
    bytes->has_failed |= !room;
    if (!room) return;
    bytes->data = room;
    if (length) memcpy(room + bytes->length, data, length);
    cut_bytes(bytes, bytes->length + length);
}

void add_string(Bytes *bytes, const char *string) { add_bytes(bytes, string, strlen(string)); }

void cut_bytes(Bytes *bytes, size_t length) {
    if (bytes->data) bytes->data[bytes->length = length] = 0;
}

void drop_bytes(Bytes *bytes, size_t length) {
    if (length) memmove(bytes->data, bytes->data + length, bytes->length - length);
    cut_bytes(bytes, bytes->length - length);
}

bool has_at(const Bytes *bytes, size_t at, const char *string) {
    size_t length = strlen(string);
    return length <= bytes->length - at && !memcmp(string_of(bytes) + at, string, length);
}

bool begins_at(const Bytes *bytes, size_t at, const char *string) {
    return bytes->length - at <= strlen(string) && !memcmp(string_of(bytes) + at, string, bytes->length - at);
}

size_t find_string(const Bytes *bytes, size_t start, const char *string) {
    for (size_t at = start; at < bytes->length; at++) {
        if (bytes->data[at] == *string && has_at(bytes, at, string)) return at;
    }
    return NOWHERE;
}

void free_bytes(Bytes *bytes) {
    free(bytes->data);
    *bytes = (Bytes){0};
}

void add_ids(Ids *ids, const int32_t *data, size_t length) {
    int32_t *room = with_room(ids->data, &ids->capacity, ids->length + length, sizeof *room);
    ids->has_failed |= !room;
    if (!room) return;
    ids->data = room;
    if (length) memcpy(room + ids->length, data, length * sizeof *room);
    ids->length += length;
}

bool has_id(const Ids *ids, int32_t id) {
    for (size_t at = 0; at < ids->length; at++) {
        if (ids->data[at] == id) return true;
    }
    return false;
}

bool ends_with_ids(const int32_t *ids, size_t length, const int32_t *end, size_t count) {
    return count <= length && !memcmp(ids + length - count, end, count * sizeof *ids);
}

void free_ids(Ids *ids) {
    free(ids->data);
    *ids = (Ids){0};
}
