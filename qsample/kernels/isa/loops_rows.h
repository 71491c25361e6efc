/* Arithmetic on one row. */
#pragma once

static TARGET void normalize(const float *x, const float *weight, float epsilon, int64_t count, float *out) {
    Floats squares[PARTS] = {0};
    for (int64_t at = 0; at < count; at += GROUP) {
        UNROLLED(part, PARTS) {
            Floats value = load_some(x, at + part * LANES, count, 0);
            squares[part] = fused(value, value, squares[part]);
        }
    }
    float factor = 1 / sqrtf(sum_of_group(squares) / (float)count + epsilon);
    for (int64_t at = 0; at < count; at += LANES) {
        Floats value = load_some(x, at, count, 0) * factor;
        store_some(out, at, count, weight ? value * load_some(weight, at, count, 0) : value);
    }
}

static TARGET void centre(const float *x, int64_t count, float *out) {
    Floats sums[PARTS] = {0};
    for (int64_t at = 0; at < count; at += GROUP) {
        UNROLLED(part, PARTS) sums[part] += load_some(x, at + part * LANES, count, 0);
    }
    float mean = sum_of_group(sums) / (float)count;
    for (int64_t at = 0; at < count; at += LANES) store_some(out, at, count, load_some(x, at, count, 0) - mean);
}

/* x times the normal distribution's share below x. The tail is Abramowitz and Stegun's 26.2.17, good to 1e-7. */
INLINE Floats exact_gelu(Floats x) {
    static const float TERMS[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
    Floats size = larger(-x, x), t = 1.f / fused(size, splat(0.2316419f), splat(1)), series = splat(1.330274429f);
    UNROLLED(term, LENGTH(TERMS)) series = fused(series, t, splat(TERMS[term]));
    Floats tail = series * t * exponential(x * x * -0.5f) * 0.3989422804f;
    return larger(splat(0), x) - size * tail;
}

/* Near 0 the quotient would lose most of its digits, so a series takes over. */
INLINE Floats hyperbolic_tangent(Floats x) {
    static const float TERMS[] = {-17 / 315.f, 2 / 15.f, -1 / 3.f, 1};
    Floats size = larger(-x, x), series = splat(62 / 2835.f), far = 1.f - 2.f / (exponential(x + x) + 1.f);
    UNROLLED(term, LENGTH(TERMS)) series = fused(series, x * x, splat(TERMS[term]));
    return (far - keep_if_above(far, splat(0.25f), size)) + keep_if_above(series * x, splat(0.25f), size);
}

static TARGET void gate(Gating gating, const float *x, const float *factor, int64_t count, float *out) {
    for (int64_t at = 0; at < count; at += LANES) {
        Floats value = load_some(x, at, count, 0), by = factor ? load_some(factor, at, count, 0) : splat(1);
        if (gating.gate == CLAMPED_SILU) {
            value = smaller(splat(gating.limit), value);
            value = value / (exponential(value * -gating.alpha) + 1.f);
            by = larger(splat(-gating.limit), smaller(splat(gating.limit), by)) + 1.f;
        } else if (gating.gate == SIGMOID) {
            value = 1.f / (exponential(-value) + 1.f);
        } else if (gating.gate == TANH || gating.gate == EXP) {
            value = gating.gate == TANH ? hyperbolic_tangent(value) : exponential(value);
        } else {
            value = gating.gate == GELU ? exact_gelu(value) : activate(gating.gate, value);
        }
        store_some(out, at, count, value * by);
    }
}

static TARGET void add(const float *a, const float *b, int64_t count, float *out) {
    for (int64_t at = 0; at < count; at += LANES) {
        store_some(out, at, count, load_some(a, at, count, 0) + load_some(b, at, count, 0));
    }
}

static TARGET void times(const float *a, const float *b, int64_t count, float *out) {
    for (int64_t at = 0; at < count; at += LANES) {
        store_some(out, at, count, load_some(a, at, count, 0) * load_some(b, at, count, 0));
    }
}

static TARGET void narrow(const float *x, int64_t count, uint16_t *out) {
    for (int64_t at = 0; at < count; at += LANES) {
        Floats value = load(x + at);
        store_float16(out + at, value - keep_if_above(splat(NAN), larger(-value, value), splat(65504)));
    }
}

static TARGET void blend(float *out, float keep, const float *x, float take, int64_t count) {
    for (int64_t at = 0; at < count; at += LANES) {
        store(out + at, fused(load(x + at), splat(take), load(out + at) * keep));
    }
}

static TARGET void rotate(float *x, const float *cos, const float *sin, int half) {
    for (int at = 0; at < half; at += LANES) {
        Floats first = load_some(x, at, half, 0), second = load_some(x + half, at, half, 0);
        Floats c = load_some(cos, at, half, 0), s = load_some(sin, at, half, 0);
        store_some(x, at, half, first * c - second * s);
        store_some(x + half, at, half, second * c + first * s);
    }
}
