/* Functions of one number: those of isa/loops.h and isa/loops_rows.h, and the logarithm of sampler/noise.c. */
#pragma once

#include "basics.cuh"

constexpr float ROUNDER = 0x1.8p23f; /* adding this leaves the nearest whole number in the lowest bits */
constexpr int ROUNDER_BITS = 0x4b400000;

enum class Gate { none, silu, gelu_tanh, gelu, sigmoid, clamped_silu, tanh, exp };

/* b if either is NaN. */
DEVICE float larger(float a, float b) { return a > b ? a : b; }
DEVICE float smaller(float a, float b) { return a < b ? a : b; }

DEVICE float exponential(float x) {
    float bounded = larger(-88, smaller(88, x));
    float shifted = fmaf(bounded, 0x1.715476p0f, ROUNDER), doublings = shifted - ROUNDER;
    float rest = fmaf(doublings, -0x1.7f7d1cp-20f, fmaf(doublings, -0x1.62e4p-1f, bounded));
    float series = fmaf(fmaf(fmaf(1 / 5040.f, rest, 1 / 720.f), rest, 1 / 120.f), rest, 1 / 24.f);
    series = fmaf(fmaf(fmaf(fmaf(series, rest, 1 / 6.f), rest, 1 / 2.f), rest, 1), rest, 1);
    return series * (bounded > -87 ? __uint_as_float((__float_as_uint(shifted) + 127) << 23) : 0);
}

/* Tempered weights: exp((x - peak) / temperature) where x is above `floor`, and otherwise 0. */
struct Weighing {
    float peak, temperature, floor;
    DEVICE float operator()(float x) const { return x > floor ? exponential((x - peak) / temperature) : 0; }
};

DEVICE float weight_below(float peak, float x) { return Weighing{peak, 1, -INFINITE}(x); }

/* Of a positive, normal number. */
DEVICE float logarithm(float x) {
    int doublings = (int)((__float_as_uint(x) + 0x004afb0d) >> 23) - 127;
    double rest = __uint_as_float(__float_as_uint(x) - ((unsigned)doublings << 23));
    double ratio = (rest - 1) / (rest + 1), square = ratio * ratio;
    double series = (((1. / 13) * square + 1. / 11) * square + 1. / 9) * square + 1. / 7;
    series = ((series * square + 1. / 5) * square + 1. / 3) * square + 1;
    return (float)(2 * ratio * series + doublings * 0x1.62e42fefa39efp-1);
}

DEVICE float exact_gelu(float x) {
    float size = larger(-x, x), t = 1.f / fmaf(size, 0.2316419f, 1);
    float series = fmaf(fmaf(1.330274429f, t, -1.821255978f), t, 1.781477937f);
    series = fmaf(fmaf(series, t, -0.356563782f), t, 0.319381530f);
    float tail = series * t * exponential(x * x * -0.5f) * 0.3989422804f;
    return larger(0, x) - size * tail;
}

DEVICE float hyperbolic_tangent(float x) {
    float square = x * x, far = 1.f - 2.f / (exponential(x + x) + 1.f);
    float series = fmaf(fmaf(62 / 2835.f, square, -17 / 315.f), square, 2 / 15.f);
    series = fmaf(fmaf(series, square, -1 / 3.f), square, 1);
    bool is_near = 0.25f > larger(-x, x);
    return (far - (is_near ? far : 0)) + (is_near ? series * x : 0);
}

/* Any but `clamped_silu`, which also changes the factor. */
DEVICE float activated(Gate gate, float x) {
    if (gate == Gate::sigmoid) return 1.f / (exponential(-x) + 1.f);
    if (gate == Gate::tanh) return hyperbolic_tangent(x);
    if (gate == Gate::exp) return exponential(x);
    if (gate == Gate::gelu) return exact_gelu(x);
    float logit = gate == Gate::silu ? x : fmaf(x * x, 0.044715f, 1) * x * 1.5957691216f;
    return x / (exponential(-logit) + 1.f);
}

/* What a norm multiplies a row by. A group of lanes calls it together. */
template <int WIDTH, class Row>
DEVICE float norm_factor(Row value_at, float epsilon) {
    float squares = 0;
    UNROLL_BY(16) for (int at = threadIdx.x % GROUP; at < WIDTH; at += GROUP) {
        float value = value_at(at);
        squares = fmaf(value, value, squares);
    }
    return 1 / sqrtf(sum_of_group(squares) / (float)WIDTH + epsilon);
}
