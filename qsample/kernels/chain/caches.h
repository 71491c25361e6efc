/* Where a layer's keys and values lie: in a row for each slot, or in pages.
 *
 * Either way a head's positions are in segments. A segment's keys are [SEGMENT / GROUP, size, GROUP], so that a vector
 * holds one component of a group of positions. Its values are [SEGMENT, size rounded up to GROUP].
 *
 * Rows are float32 [slots, heads, positions...]. A ring is a row of whole segments that wraps round.
 * Pages are bytes [pages, blocks, block]. A page holds one segment, and has a block for each head of several layers:
 * the keys, the values, and for int8 a float32 scale for each key and then for each value.
 *
 * A table [slots, segments, 3] holds an Entry for each segment. So slots that part ways within a segment still share
 * its first groups. Its scales are all in its own page. */
#pragma once

#include "chain.h"

enum { SEGMENT = 128 };

typedef struct {
    int heads, size;
    Storage storage;
    int keys, values, keys_out, values_out; /* of rows */
    bool is_ring;
    int pages, table;
    int64_t first_block;
} CacheInputs;

typedef struct {
    int32_t page, earlier_page, split; /* the positions before `split`, which is whole groups, are in `earlier_page` */
} Entry;

typedef struct {
    CacheInputs form;
    char *keys, *values;
    int64_t capacity; /* the positions in a row, or that the table has room for */
    const Entry *table;
    int64_t pages, page_bytes, block_bytes;
} Caches;

typedef struct {
    char *keys, *values;
    float *key_scales, *value_scales; /* of int8 */
    int split;
    int64_t to_earlier; /* the bytes from a key or a value to where it really is, if it lies before the split */
} Segment;

bool create_caches(Chain *, Node *, int heads, int size, bool writes, CacheInputs *);
bool plan_caches(Node *, const CacheInputs *, int64_t slots, Caches *);
/* Whether a slot has somewhere to keep the positions from `first` to `end`. */
bool has_room(const Caches *, int64_t slot, int64_t first, int64_t end);
/* `key` and `value` are padded with zeros to whole groups. */
void write_caches(const Isa *, const Caches *, int64_t slot, int head, int64_t position, const float *key,
                  const float *value);

static inline int bytes_of(Storage storage) { return storage == AS_FLOAT32 ? 4 : storage == AS_FLOAT16 ? 2 : 1; }

/* The segment that holds `position`. */
static inline Segment segment_of(const Caches *caches, int64_t slot, int head, int64_t position) {
    int64_t size = caches->form.size, padded = round_up(size, GROUP), item = bytes_of(caches->form.storage);
    if (!caches->table) {
        int64_t start = position / SEGMENT * SEGMENT,
                place = start < caches->capacity ? start : start % caches->capacity;
        int64_t entry = (slot * caches->form.heads + head) * caches->capacity + place;
        return (Segment){.keys = caches->keys + entry * size * item, .values = caches->values + entry * padded * item};
    }
    Entry entry = caches->table[(slot * caches->capacity + position) / SEGMENT];
    char *keys = caches->keys + entry.page * caches->page_bytes + head * caches->block_bytes;
    Segment segment = {.keys = keys, .values = keys + SEGMENT * size * item, .split = entry.split};
    if (entry.split) segment.to_earlier = (entry.earlier_page - (int64_t)entry.page) * caches->page_bytes;
    if (caches->form.storage == AS_INT8) {
        segment.key_scales = (float *)(segment.values + SEGMENT * padded);
        segment.value_scales = segment.key_scales + SEGMENT;
    }
    return segment;
}
