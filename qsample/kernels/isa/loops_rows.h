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

static TARGET void add(const float *a, const float *b, int64_t count, float *out) {
    for (int64_t at = 0; at < count; at += LANES) {
        store_some(out, at, count, load_some(a, at, count, 0) + load_some(b, at, count, 0));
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
