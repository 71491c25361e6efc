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
/* Never NULL. */
static inline const char *string_of(const Bytes *bytes) { return bytes->data ? bytes->data : ""; }
void free_bytes(Bytes *bytes);

void add_ids(Ids *ids, const int32_t *data, size_t length);
static inline void add_id(Ids *ids, int32_t id) { add_ids(ids, &id, 1); }
bool has_id(const Ids *ids, int32_t id);
void free_ids(Ids *ids);
