/* Lists that grow. One that is all zeros is empty.
 *
 * If memory runs out, a list stays as it was and remembers that, so its user need check only once, at the end. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Once anything has been added, even nothing, a zero byte follows the last one. */
typedef struct {
    char *data;
    size_t length, capacity;
    bool has_failed;
} Bytes;

typedef struct {
    int32_t *data;
    size_t length, capacity;
    bool has_failed;
} Ids;

void add_bytes(Bytes *bytes, const void *data, size_t length);
void add_string(Bytes *bytes, const char *string);
/* Keep only the first `length` bytes. */
void cut_bytes(Bytes *bytes, size_t length);
/* Remove the first `length` bytes. */
void drop_bytes(Bytes *bytes, size_t length);
/* Never NULL. */
static inline const char *string_of(const Bytes *bytes) { return bytes->data ? bytes->data : ""; }
void free_bytes(Bytes *bytes);

#define NOWHERE SIZE_MAX
bool has_at(const Bytes *bytes, size_t at, const char *string);
/* Whether the bytes from `at` to the end are the beginning of `string`, or all of it. */
bool begins_at(const Bytes *bytes, size_t at, const char *string);
/* The first place of `string` from `start` on, or NOWHERE. */
size_t find_string(const Bytes *bytes, size_t start, const char *string);

void add_ids(Ids *ids, const int32_t *data, size_t length);
static inline void add_id(Ids *ids, int32_t id) { add_ids(ids, &id, 1); }
bool has_id(const Ids *ids, int32_t id);
bool ends_with_ids(const int32_t *ids, size_t length, const int32_t *end, size_t count);
void free_ids(Ids *ids);
