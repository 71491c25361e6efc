/* Included by each instruction set's file, after its own functions. */
#pragma once

#include <math.h>
#include <string.h>

enum { PARTS = GROUP / LANES /* vectors in a group */ };

/* For a loop with a constant bound, whose vectors are to stay in registers. */
#define UNROLLED(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)

INLINE Floats splat(float x) { return x - (Floats){0}; }

INLINE Floats load(const float *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE Floats load_bytes(const char *from) { return floats_of(load_signed(from)); }

INLINE int bytes_of(Storage storage) { return storage == AS_FLOAT32 ? 4 : 2; }

INLINE Floats load_as(Storage storage, const char *from) {
    return storage == AS_FLOAT16   ? load_float16(from)
           : storage == AS_FLOAT32 ? load((const float *)from)
                                   : load_bfloat16(from);
}

INLINE void store(float *to, Floats x) { memcpy(to, &x, sizeof x); }

/* From index `at` of `count` values, with `fill` in the lanes past them. */
INLINE Floats load_some(const float *from, int64_t at, int64_t count, float fill) {
    if (__builtin_expect(at + LANES <= count, 1)) return load(from + at);
    float lanes[LANES];
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = at + lane < count ? from[at + lane] : fill;
    return load(lanes);
}

INLINE void store_some(float *to, int64_t at, int64_t count, Floats x) {
    if (__builtin_expect(at + LANES <= count, 1)) {
        store(to + at, x);
        return;
    }
    float lanes[LANES];
    store(lanes, x);
    for (int lane = 0; lane < LANES && at + lane < count; lane++) to[at + lane] = lanes[lane];
}

/* Uses `parts` up. */
INLINE float sum_of_group(Floats *parts) {
    for (int half = PARTS / 2; half; half /= 2) {
        UNROLLED(part, half) parts[part] += parts[part + half];
    }
    return sum_of_lanes(parts[0]);
}

#define ROUNDER 0x1.8p23f /* adding this leaves the nearest whole number in the lowest bits */

/* Within a few units of the last place. It is 0 below e^-87, stops growing at e^88, and keeps NaN. */
INLINE Floats exponential(Floats x) {
    Floats bounded = larger(splat(-88), smaller(splat(88), x));
    Floats shifted = fused(bounded, splat(0x1.715476p0f), splat(ROUNDER)), doublings = shifted - ROUNDER;
    Floats rest = fused(doublings, splat(-0x1.62e4p-1f), bounded); /* ln 2, in two parts */
    rest = fused(doublings, splat(-0x1.7f7d1cp-20f), rest);

    static const float TAYLOR[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    Floats series = splat(1 / 5040.f);
    UNROLLED(term, LENGTH(TAYLOR)) series = fused(series, rest, splat(TAYLOR[term]));

    Words bits;
    Floats power;
    memcpy(&bits, &shifted, sizeof bits);
    bits = (bits + 127) << 23;
    memcpy(&power, &bits, sizeof power);
    return series * keep_if_above(power, bounded, splat(-87));
}

#include "loops_adapters.h"
#include "loops_attention.h"
#include "loops_linear.h"
#include "loops_logits.h"
#include "loops_rows.h"

#define LOOPS                                                                                                    \
    .quantize = quantize, .multiply = multiply, .normalize = normalize, .add = add, .blend = blend,              \
    .rotate = rotate, .accumulate = accumulate, .soften = soften, .survey = survey,                              \
    .count_at_least = count_at_least, .collect = collect, .weigh = weigh, .weigh_blocks = weigh_blocks,          \
    .centre = centre, .gate = gate, .times = times, .narrow = narrow, .shrink = shrink, .expand = expand
