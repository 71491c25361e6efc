/* qsample.Sampler: all of docs/guide/sampling.md. `qsample.nn.Sampler` is the definition, and the names here are its names.
 *
 * The shortlist and the dense path draw with different noise, so a row must take the path that the module takes. */
#pragma once

#include "../isa/half.h"
#include "../isa/isa.h"

extern const Operator SAMPLER;

enum { SHORTLIST = 128, TOP_LOGPROBS = 20, OFF = 1 << 23 /* a top_k that no vocabulary reaches */ };
#define MASKED -3e38f

/* noise.c */

enum { LIMB = 1 << 12, ROUNDS = 6, KEY_BYTES = 11 };

typedef struct {
    const uint16_t *round_table; /* [LIMB] */
    uint32_t keys[ROUNDS];
} Noise;

/* `key_table` is [KEY_BYTES * 256, ROUNDS]. */
Noise noise_at(const uint16_t *key_table, const uint16_t *round_table, const int32_t *seed, uint32_t position);
float uniform(const Noise *, uint32_t id);
/* The index of the largest weight over its noise, with the lowest id on a tie. `ids` may be NULL: then they count up
 * from `first_id`. */
int race(const Noise *, const float *weights, const int32_t *ids, uint32_t first_id, int count);
/* Of a positive, normal number. */
float logarithm(float x);

/* top.c */

/* A value and its id in one integer, which sorts the largest value first, and then the lowest id. */
typedef uint64_t Ranked;

/* Floats in their order, as integers. */
#define SIGN 0x80000000u
static inline uint32_t order_of(float value) {
    uint32_t bits = bits_of_float(value + 0); /* the two zeros are one */
    return bits & SIGN ? ~bits : bits | SIGN;
}
static inline float value_in_order(uint32_t order) { return float_of_bits(order & SIGN ? order & ~SIGN : ~order); }
Ranked ranked(float value, int32_t id);
static inline float value_of(Ranked each) { return value_in_order(~(uint32_t)(each >> 32)); }
static inline int32_t id_of(Ranked each) { return (int32_t)(uint32_t)each; }
void sort_ranked(Ranked *items, Ranked *spare, int count);

#define TOP_ROOM(k) (2 * (k) + 2 * COLLECTED_AT_ONCE)
/* Put the k largest of `x` first in `best`, which must have room for 2 * TOP_ROOM(k). False if there is a NaN. */
bool find_top(const Isa *, const float *x, int64_t count, int k, Ranked *best);

/* adjust.c */

typedef struct {
    uint8_t *repetition, *presence;
    int32_t *frequency;
} History;

typedef struct {
    History history;
    float repetition, presence, frequency;
    const int32_t *bias_ids, *stop_ids;
    const float *bias_values;
    int64_t biases, stops; /* there are no stops once the output has min_tokens */
    const uint8_t *mask;   /* or NULL */
} Penalties;

float penalised(const Penalties *, float logit, bool is_repeated, bool is_present, int32_t count);
float adjusted(const Penalties *, float logit, int32_t id);
/* The most that a token can reach whose raw logit is at most `logit`, after `generated` output tokens. */
float ceiling(const Penalties *, float logit, int64_t generated);
bool changes_any(const Penalties *, int64_t count);
void adjust_all(const Penalties *, const float *logits, int64_t count, float *out);

/* draw.c, dense.c, and for the built-in processors repeats.c and bands.c */

typedef struct {
    bool greedy;
    float temperature, top_p /* 2 when off */, min_p;
    int top_k; /* 1 when greedy */
} Filters;

/* The tokens before `position`. That of position p is at p % length. */
typedef struct {
    const int32_t *ring;
    int64_t length, position;
} Past;

static inline int64_t remembered(const Past *past) { return MAX(MIN(past->position, past->length), 0); }

typedef struct {
    float multiplier /* 0 when off */, base;
    int64_t allowed_length, last_n, start;
    const uint8_t *breakers; /* or NULL */
} Dry;

typedef struct {
    bool is_on, cuts; /* whether any is on; and whether typical_p or XTC is, which need all that `filters` keep */
    Past past;
    int64_t last_n; /* -1 when off */
    Dry dry;
    float sigmas, typical_p /* 1 when off */, xtc_probability /* 0 when off */, xtc_threshold;
    Filters filters; /* where a temperature of 0 is not yet greedy */
} BuiltIn;

typedef struct {
    const Isa *isa;
    const float *raw, *logits; /* before and after the user's processors */
    int64_t vocab, num_valid, generated;
    Penalties penalties;
    Filters filters;
    Noise noise;
    BuiltIn built_in;
} Problem;

enum { OK, IDLE, INVALID_LOGITS, ALL_MASKED, NO_MEMORY = -1 };

/* One position's part of the outputs, which start as they are for an idle row. */
typedef struct {
    int32_t *token, *top_ids;
    float *token_logprob, *top_logprobs; /* NULL unless they are wanted */
    float *probs;                        /* likewise */
} Outputs;

/* Each returns the status. */
int draw(const Problem *, const Outputs *);
int draw_densely(const Problem *, float raw_peak, const Outputs *);

/* These change adjusted logits, and are false if there is no memory. `floor` is below those that top-k keeps. */
bool penalise_repeats(const Problem *, float *logits);
void keep_near_peak(float *logits, int64_t count, float peak, float sigmas);
bool cut_bands(const Problem *, float *logits, float peak, float floor);

int status_at(float peak);
float total_weight(const Isa *, const float *x, int64_t count, Weighing);
/* What a logit exceeds its log-probability by. */
float log_normaliser(const Isa *, const float *logits, int64_t count, float peak);
void scale_to_one(float *weights, int64_t count);
