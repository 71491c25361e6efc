/* Rows of activations times a panel of a matrix. */
#pragma once

#include "fetch.h"

enum {
    PANEL_VECTORS = PANEL / LANES,
    MAX_VECTORS = MIN(PANEL_VECTORS, 2 * WIDE), /* at once, for a single row of activations */
    FETCH_DISTANCE = 4096,                      /* bytes, for a panel that is read just once */
};

/* For each of LANES vectors, the sum of its lanes or else their largest, as one vector. Uses `each` up. */
INLINE Floats across_lanes(Floats *each, const bool sums) {
    _Pragma("GCC unroll 4") for (int count = LANES / 2; count; count /= 2) {
        UNROLLED(at, count) {
            Floats even = even_lanes(each[2 * at], each[2 * at + 1]), odd = odd_lanes(each[2 * at], each[2 * at + 1]);
            each[at] = sums ? even + odd : larger(even, odd);
        }
    }
    return each[0];
}

/* Up to LANES blocks, so that their scales fill a vector. Returns zeros, with NaN for any value that is not finite. */
INLINE Floats quantize_blocks(const float *x, int count, const int block, int zero, char *out, BlockOfActivations *of) {
    Floats each[LANES], spoilt = splat(0);
    UNROLLED(index, LANES) {
        Floats largest = splat(0), zeros = splat(0);
        for (int at = 0; index < count && at < block; at += LANES) {
            Floats value = load(x + index * block + at);
            largest = larger(larger(value, -value), largest);
            zeros = fused(value, splat(0), zeros);
        }
        each[index] = largest;
        spoilt += zeros;
    }
    const Floats sizes = across_lanes(each, false), too_small = splat(0x1.4484bep-100f); /* the float below 1e-30 */
    float factors[LANES], scales[LANES], totals[LANES];
    store(factors, keep_if_above(127.f / sizes, sizes, too_small));
    store(scales, keep_if_above(sizes / 127.f, sizes, too_small));
    if (sum_of_lanes(spoilt) != 0) return spoilt;
    UNROLLED(index, LANES) {
        Floats total = splat(0);
        for (int at = 0; index < count && at < block; at += LANES) {
            Floats whole = fused(load(x + index * block + at), splat(factors[index]), splat(ROUNDER)) - ROUNDER;
            store_bytes(out + index * block + at, whole);
            total += whole; /* exact, so the order is free */
        }
        each[index] = total;
    }
    store(totals, across_lanes(each, true) * (float)-zero);
    for (int index = 0; index < count; index++) of[index] = (BlockOfActivations){scales[index], (int32_t)totals[index]};
    return spoilt;
}

static TARGET void quantize(const Matrix *matrix, const float *x, char *out) {
    BlockOfActivations *of_blocks = (BlockOfActivations *)(out + matrix->columns);
    const int block = matrix->block, blocks = (int)(matrix->columns / block);
    const int zero = matrix->has_zeros ? 1 : matrix->zero;
    Floats spoilt = splat(0);
    for (int first = 0; first < blocks; first += LANES) {
        char *to = out + first * block;
#define SOME_BLOCKS(size) \
    quantize_blocks(x + first * block, MIN(LANES, blocks - first), size, zero, to, of_blocks + first)
        spoilt += block == 32 ? SOME_BLOCKS(32) : block == 64 ? SOME_BLOCKS(64) : SOME_BLOCKS(block);
    }
    if (sum_of_lanes(spoilt) == 0) return;
    memset(out, 0, matrix->columns);
    for (int index = 0; index < blocks; index++) of_blocks[index] = (BlockOfActivations){NAN, 0};
}

/* One pass over a panel: some of its rows, for up to MAX_ROWS rows of activations. */
typedef struct {
    const Matrix *matrix;
    const char *panel, *x;
    int64_t x_stride;
    int first_vector;
    uintptr_t fetch; /* what to ask memory for meanwhile */
    int fetch_bytes; /* for each block */
    bool is_fleeting; /* it will be read at once, and never again */
    float (*results)[PANEL];
} Pass;

INLINE uintptr_t fetch(const Pass *pass, uintptr_t from) {
    for (int at = 0; at < pass->fetch_bytes; at += LINE) fetch_line((const void *)(from + at), pass->is_fleeting);
    return from + pass->fetch_bytes;
}

INLINE Words load_words(const char *from) {
    Words words;
    memcpy(&words, from, sizeof words);
    return words;
}

/* `span` is the columns in one stretch of code, and divides the block. */
INLINE void pass_of_integers(Pass *pass, const Storage storage, const int rows, const int vectors, const int span,
                             const bool has_zeros) {
    const Matrix *matrix = pass->matrix;
    const int block = matrix->block, scale_bytes = matrix->scale_bytes, first = pass->first_vector * LANES;
    const int columns_at_once = storage == AS_INT4 ? 8 : 4;
    const Storage of_scales = matrix->of_scales;
    const int64_t columns = matrix->columns, stride = pass->x_stride;
    const char *weights = pass->panel, *x = pass->x, *of_blocks = x + columns;
    uintptr_t ahead = pass->fetch;
    Floats totals[MAX_ROWS][MAX_VECTORS];
    UNROLLED(row, rows) UNROLLED(v, vectors) totals[row][v] = splat(0);

    for (int64_t start = 0; start < columns; start += block, of_blocks += sizeof(BlockOfActivations)) {
        ahead = fetch(pass, ahead);
        const char *scales = weights + first * scale_bytes;
        weights += PANEL * scale_bytes;
        Sums sums[MAX_ROWS][MAX_VECTORS];
        UNROLLED(row, rows) {
            Sums offset = sums_from(((const BlockOfActivations *)(of_blocks + row * stride))->offset);
            UNROLLED(v, vectors) {
                sums[row][v] = offset;
                if (has_zeros) sums[row][v] *= load_signed(weights + first + v * LANES) + sums_from(matrix->zero);
            }
        }
        if (has_zeros) weights += PANEL;
        for (const char *end = x + block; x < end;) {
            Sums small[MAX_ROWS][MAX_VECTORS];
            UNROLLED(row, rows) UNROLLED(v, vectors) small[row][v] = begin_small(sums[row][v]);
            _Pragma("GCC unroll 4") for (int done = 0; done < span; done += columns_at_once) {
                UNROLLED(v, vectors) {
                    Words words = load_words(weights + (first + v * LANES) * 4);
                    Words low = words & 0x0f0f0f0f, high = words >> 4 & 0x0f0f0f0f;
                    UNROLLED(row, rows) {
                        const char *own = x + row * stride;
                        if (storage == AS_INT4) small[row][v] = dot_small(small[row][v], low, high, own);
                        else sums[row][v] = dot(sums[row][v], words, own);
                    }
                }
                x += columns_at_once;
                weights += PANEL * 4;
            }
            if (storage != AS_INT4) continue;
            UNROLLED(row, rows) UNROLLED(v, vectors) sums[row][v] = end_small(sums[row][v], small[row][v]);
        }
        UNROLLED(v, vectors) {
            Floats scale = load_as(of_scales, scales + v * LANES * scale_bytes);
            UNROLLED(row, rows) {
                float of_x = ((const BlockOfActivations *)(of_blocks + row * stride))->scale;
                totals[row][v] = fused(floats_of(sums[row][v]), scale * of_x, totals[row][v]);
            }
        }
    }
    UNROLLED(row, rows) UNROLLED(v, vectors) store(&pass->results[row][first + v * LANES], totals[row][v]);
}

INLINE void pass_of_floats(Pass *pass, const Storage storage, const int rows, const int vectors) {
    const int size = bytes_of(storage), first = pass->first_vector * LANES, block = pass->matrix->block;
    const int64_t columns = pass->matrix->columns, stride = pass->x_stride / sizeof(float);
    const char *weights = pass->panel + first * size;
    const float *x = (const float *)pass->x;
    uintptr_t ahead = pass->fetch;
    Floats totals[MAX_ROWS][MAX_VECTORS];
    UNROLLED(row, rows) UNROLLED(v, vectors) totals[row][v] = splat(0);

    for (int64_t start = 0; start < columns; start += block) {
        ahead = fetch(pass, ahead);
        for (int64_t column = start; column < MIN(start + block, columns); column++) {
            UNROLLED(v, vectors) {
                Floats weight = load_as(storage, weights + (column * PANEL + v * LANES) * size);
                UNROLLED(row, rows) totals[row][v] = fused(weight, splat(x[row * stride + column]), totals[row][v]);
            }
        }
    }
    UNROLLED(row, rows) UNROLLED(v, vectors) store(&pass->results[row][first + v * LANES], totals[row][v]);
}

INLINE int rows_at_once(Storage storage) { return storage == AS_INT8 ? INT8_ROWS : MAX_ROWS; }
INLINE int vectors_at_once(int rows) { return rows == 1 ? MAX_VECTORS : MIN(PANEL_VECTORS, (int)WIDE); }

INLINE void pass_with(Pass *pass, const Storage storage, const bool has_zeros, const int rows) {
    const int vectors = vectors_at_once(rows);
    const bool is_long = storage == AS_INT4 && (int)SMALL_SPAN > GROUP && pass->matrix->block % SMALL_SPAN == 0;
    if (storage != AS_INT4 && storage != AS_INT8) pass_of_floats(pass, storage, rows, vectors);
    else if (is_long) pass_of_integers(pass, storage, rows, vectors, SMALL_SPAN, has_zeros);
    else pass_of_integers(pass, storage, rows, vectors, GROUP, has_zeros);
}

/* A function for each storage, with a loop for each count of rows. */
#define DEFINE_PASS(name, storage, has_zeros)                                              \
    static TARGET void pass_##name(Pass *pass, int rows) {                                 \
        switch (rows) {                                                                    \
        case 1: pass_with(pass, storage, has_zeros, 1); break;                             \
        case 2: pass_with(pass, storage, has_zeros, 2); break;                             \
        case 3: pass_with(pass, storage, has_zeros, MIN(3, rows_at_once(storage))); break; \
        case 4: pass_with(pass, storage, has_zeros, MIN(4, rows_at_once(storage))); break; \
        case 5: pass_with(pass, storage, has_zeros, MIN(5, rows_at_once(storage))); break; \
        default: pass_with(pass, storage, has_zeros, rows_at_once(storage));               \
        }                                                                                  \
    }
DEFINE_PASS(int4, AS_INT4, false)
DEFINE_PASS(int4_with_zeros, AS_INT4, true)
DEFINE_PASS(int8, AS_INT8, false)
DEFINE_PASS(int8_with_zeros, AS_INT8, true)
DEFINE_PASS(float32, AS_FLOAT32, false)
DEFINE_PASS(bfloat16, AS_BFLOAT16, false)
DEFINE_PASS(float16, AS_FLOAT16, false)

/* Both are x times the logistic function of something. */
INLINE Floats activate(Gate gate, Floats x) {
    Floats logit = gate == SILU ? x : fused(x * x, splat(0.044715f), splat(1)) * x * 1.5957691216f;
    return x / (exponential(-logit) + 1.f);
}

INLINE void finish(const Product *product, int64_t panel, float *results, float *out) {
    Gate gate = product->matrix->gate;
    int width = gate == NO_GATE ? PANEL : PANEL / 2;
    for (int at = 0; product->bias && at < PANEL; at += LANES) {
        store(results + at, load(results + at) + load(product->bias + panel * PANEL + at));
    }
    for (int at = 0; at < width; at += LANES) {
        Floats result = load(results + at);
        if (gate != NO_GATE) result = activate(gate, result) * load(results + width + at);
        store_some(out, panel * width + at, product->out_width, result);
    }
}

static TARGET void multiply(const Product *product, int64_t panel, int64_t first_row, int64_t end_row) {
    static void (*const PASSES[][2])(Pass *, int) = {
        {pass_int4, pass_int4_with_zeros}, {pass_int8, pass_int8_with_zeros}, {pass_float32}, {pass_bfloat16},
        {pass_float16},
    };
    const Matrix *matrix = product->matrix;
    _Alignas(LINE) float results[CHUNK][PANEL];
    Pass pass;
    pass.matrix = matrix;
    pass.panel = matrix->panels + panel * matrix->panel_bytes;
    pass.x_stride = product->x_stride;

    /* Several passes share the fetching of the next panel, so that memory is never idle. */
    int count = (int)(end_row - first_row), blocks = (int)divide_up(matrix->columns, matrix->block);
    int most = rows_at_once(matrix->storage),
        passes = (int)divide_up(count, most) * (PANEL_VECTORS / vectors_at_once(count));
    pass.fetch = (uintptr_t)pass.panel + (passes == 1 ? FETCH_DISTANCE : matrix->panel_bytes);
    pass.fetch_bytes = (int)round_up(divide_up(matrix->block_bytes, passes), LINE);
    pass.is_fleeting = passes == 1 && gains_by_bypassing();
    int width = matrix->gate == NO_GATE ? PANEL : PANEL / 2;
    uintptr_t fetch_end = pass.fetch + matrix->panel_bytes;
    if (product->adapted) fetch_bands(product->adapted, panel, first_row, end_row);

    for (int64_t row = first_row; row < end_row; row += most) {
        int rows = (int)MIN(most, end_row - row);
        for (int each = 0; each < rows; each++) {
            const float *out = product->out + (row + each) * product->out_width + panel * width;
            for (int at = 0; at < width; at += GROUP) __builtin_prefetch(out + at, 1);
        }
        pass.results = results + (row - first_row);
        pass.x = product->x + row * product->x_stride;
        for (pass.first_vector = 0; pass.first_vector < PANEL_VECTORS; pass.first_vector += vectors_at_once(rows)) {
            PASSES[matrix->storage][matrix->has_zeros](&pass, rows);
            pass.fetch += (uintptr_t)blocks * pass.fetch_bytes;
            if (pass.fetch >= fetch_end) pass.fetch_bytes = 0;
        }
    }
    if (product->adapted) expand_all(product->adapted, panel, first_row, end_row, results);
    /* A gate is a long chain of steps, so it is quicker for many rows in a row than between the passes. */
    for (int each = 0; each < count; each++) {
        finish(product, panel, results[each], product->out + (first_row + each) * product->out_width);
    }
}
