/* Head norms, rotary embedding, the write to the caches, and softmax over each token's live keys.
 *
 * The softmax is taken over fixed segments from position 0, which are merged in order. So the order of every sum is the
 * same whether threads share a token's segments or tokens share a thread, and wherever in memory a segment lies. */
#pragma once

#include "caches.h"

enum { MAX_HEAD_SIZE = 1024 };
enum { QUERY, KEY, VALUE };

typedef struct {
    int operand, at; /* the value, and the column where the heads start in it */
    const float *norm;
    float epsilon;
} Projection;

typedef struct {
    const Isa *isa;
    Projection projections[3];
    CacheInputs caches;
    int heads, kv_heads, size, padded_size, window;
    bool is_chunked; /* the window ends at its own multiples */
    bool writes;     /* or it has no key and no value, and reads the caches of another layer */
    int writer;      /* the result of that layer, if it is in this chain, and otherwise -1 */
    int sees;        /* if not 0, every token sees so many positions, and none has one of its own */
    int remaining;   /* an operand by which a token sees ahead: so many positions from its own on. Or -1 */
    SlotInputs slots;
    const float *sinks;
    float scale, softcap;
    int angles;      /* an operand with each token's cosines and then its sines, or -1 */
    Tensor cos, sin; /* or else tables of those, if it rotates at all */
} Attention;

/* Of one query, over some segments: the weighted values, before they are divided by `sum`. */
typedef struct {
    float peak, sum, unused[GROUP - 2], values[];
} Partial;

typedef struct {
    const Attention *attention;
    Value projected[3], angles, remaining, out;
    Buffer *queries, *partials;
    Caches caches;
    Slots slots;
    int64_t tile;  /* the tokens of a run that pass each segment together */
    int64_t parts; /* how many items share a query's segments */
} Job;

/* The first position that the token at `position` sees. */
static inline int64_t first_seen(const Attention *attention, int64_t position) {
    if (!attention->window) return 0;
    return attention->is_chunked ? position - position % attention->window : MAX(0, position + 1 - attention->window);
}

static inline int64_t partial_bytes(const Attention *attention) {
    return sizeof(Partial) + attention->padded_size * sizeof(float);
}

static inline Partial *partial_of(const Job *job, int64_t row, int head, int64_t part) {
    return (Partial *)((char *)row_in(job->partials, row) + (head * job->parts + part) * partial_bytes(job->attention));
}

/* The phases in weighing.c, whose argument is a Job. */
void attend(const void *argument, int64_t item);
void finish_attending(const void *argument, int64_t row);
