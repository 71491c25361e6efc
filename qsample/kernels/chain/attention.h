/* Head norms, rotary embedding, the write to the caches, and softmax over each token's live keys.
 *
 * Keys are [B, heads, C / GROUP, size, GROUP], so that a vector holds one component of a group of positions. Values are
 * [B, heads, C, size rounded up to GROUP]. The softmax is taken over fixed segments from position 0, which are merged
 * in order. So the order of every sum is the same whether threads share a token's segments or tokens share a thread.
 * A ring is whole segments, so it gives the bits of a cache that holds every position. */
#pragma once

#include "slots.h"

enum {
    SEGMENT = 128,
    MAX_HEAD_SIZE = 1024,
    TILE = 16,      /* queries in an item: they pass one segment together */
    FEW_ITEMS = 32, /* below this, each segment is an item of its own */
};
enum { QUERY, KEY, VALUE };

typedef struct {
    int operand, at; /* the value, and the column where the heads start in it */
    const float *norm;
    float epsilon;
    int cache, cache_out;
} Projection;

typedef struct {
    const Isa *isa;
    Projection projections[3];
    int heads, kv_heads, size, padded_size, window;
    bool is_chunked, is_ring; /* the window ends at its own multiples; the caches wrap round */
    bool writes;              /* or it has no key and no value, and reads the caches of another layer */
    int sees;                 /* if not 0, every token sees so many positions, and none has one of its own */
    SlotInputs slots;
    const float *sinks;
    float scale, softcap;
    Tensor cos, sin;
} Attention;

/* Of one query, over some segments: the weighted values, before they are divided by `sum`. */
typedef struct {
    float peak, sum, unused[GROUP - 2], values[];
} Partial;

typedef struct {
    const Attention *attention;
    Value projected[3], out;
    Buffer *queries, *partials;
    float *keys, *values;
    Slots slots;
    int64_t capacity;     /* C */
    int64_t tiles, parts; /* of a slot's queries for one key head; of a query's segments */
} Job;

/* The first position that the token at `position` sees. */
static inline int64_t first_seen(const Attention *attention, int64_t position) {
    if (!attention->window) return 0;
    return attention->is_chunked ? position - position % attention->window : MAX(0, position + 1 - attention->window);
}

static inline bool is_asking(const Job *job, int64_t row) { return job->attention->sees || is_live(&job->slots, row); }

static inline int64_t place_of(const Job *job, int64_t position) {
    return position < job->capacity ? position : position % job->capacity;
}

static inline float *keys_of(const Job *job, int64_t slot, int head, int64_t position) {
    int64_t first_group = (slot * job->attention->kv_heads + head) * job->capacity + place_of(job, position) / GROUP * GROUP;
    return job->keys + first_group * job->attention->size + position % GROUP;
}

static inline float *values_of(const Job *job, int64_t slot, int head, int64_t position) {
    int64_t entry = (slot * job->attention->kv_heads + head) * job->capacity + place_of(job, position);
    return job->values + entry * job->attention->padded_size;
}

static inline int64_t partial_bytes(const Attention *attention) {
    return sizeof(Partial) + attention->padded_size * sizeof(float);
}

static inline Partial *partial_of(const Job *job, int64_t row, int head, int64_t part) {
    return (Partial *)((char *)row_in(job->partials, row) + (head * job->parts + part) * partial_bytes(job->attention));
}

/* The phases in softmax.c, whose argument is a Job. */
void attend(const void *argument, int64_t item);
void finish_attending(const void *argument, int64_t row);
