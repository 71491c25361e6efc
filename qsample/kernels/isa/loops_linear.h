/* Rows of activations times a panel of a matrix. */
#pragma once

enum {
    PANEL_VECTORS = PANEL / LANES,
    MAX_VECTORS = MIN(PANEL_VECTORS, 2 * WIDE), /* at once, for a single row of activations */
    FETCH_DISTANCE = 4096,                      /* bytes, for a panel that is read just once */
};

static TARGET void quantize(const Matrix *matrix, const float *x, char *out) {
    Floats zeros = splat(0);
    for (int64_t at = 0; at < matrix->columns; at += LANES) zeros = fused(load(x + at), splat(0), zeros);
    bool is_finite = sum_of_lanes(zeros) == 0;

    BlockOfActivations *blocks = (BlockOfActivations *)(out + matrix->columns);
    for (int64_t start = 0; start < matrix->columns; start += matrix->block, blocks++) {
        Floats largest = splat(0), total = splat(0);
        for (int at = 0; at < matrix->block; at += LANES) {
            Floats value = load(x + start + at);
            largest = larger(larger(value, -value), largest);
        }
        float size = largest_lane(largest);
        if (!is_finite || size < 1e-30f) {
            memset(out + start, 0, matrix->block);
            *blocks = (BlockOfActivations){is_finite ? 0 : NAN, 0};
            continue;
        }
        Floats factor = splat(127 / size);
        for (int at = 0; at < matrix->block; at += LANES) {
            Floats whole = fused(load(x + start + at), factor, splat(ROUNDER)) - ROUNDER;
            store_bytes(out + start + at, whole);
            total += whole; /* exact, so the order is free */
        }
        *blocks = (BlockOfActivations){size / 127, -matrix->zero * (int32_t)sum_of_lanes(total)};
    }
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
    float results[MAX_ROWS][PANEL];
} Pass;

INLINE uintptr_t fetch(const Pass *pass, uintptr_t from) {
    for (int at = 0; at < pass->fetch_bytes; at += LINE) {
        if (pass->is_fleeting) __builtin_prefetch((const void *)(from + at), 0, 0);
        else __builtin_prefetch((const void *)(from + at), 0, 2);
    }
    return from + pass->fetch_bytes;
}

/* Weights that bypass the caches leave the rest of the program there. That has been measured on AMD's CPUs only. */
INLINE bool gains_by_bypassing(void) {
#if defined(__x86_64__)
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

INLINE Words load_words(const char *from) {
    Words words;
    memcpy(&words, from, sizeof words);
    return words;
}

INLINE void pass_of_integers(Pass *pass, const Storage storage, const int rows, const int vectors) {
    const Matrix *matrix = pass->matrix;
    const int block = matrix->block, scale_bytes = matrix->scale_bytes, first = pass->first_vector * LANES;
    const int columns_at_once = storage == AS_INT4 ? 8 : 4;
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
            UNROLLED(v, vectors) sums[row][v] = offset;
        }
        for (const char *end = x + block; x < end;) {
            _Pragma("GCC unroll 2") for (int done = 0; done < 16; done += columns_at_once) {
                UNROLLED(v, vectors) {
                    Words words = load_words(weights + (first + v * LANES) * 4);
                    Words low = words & 0x0f0f0f0f, high = words >> 4 & 0x0f0f0f0f;
                    UNROLLED(row, rows) {
                        const char *own = x + row * stride;
                        sums[row][v] = storage == AS_INT4 ? dot_small(sums[row][v], low, high, own)
                                                          : dot(sums[row][v], words, own);
                    }
                }
                x += columns_at_once;
                weights += PANEL * 4;
            }
        }
        UNROLLED(v, vectors) {
            Floats scale =
                scale_bytes == 2 ? load_float16(scales + v * LANES * 2) : load((const float *)scales + v * LANES);
            UNROLLED(row, rows) {
                float of_x = ((const BlockOfActivations *)(of_blocks + row * stride))->scale;
                totals[row][v] = fused(floats_of(sums[row][v]), scale * of_x, totals[row][v]);
            }
        }
    }
    UNROLLED(row, rows) UNROLLED(v, vectors) store(&pass->results[row][first + v * LANES], totals[row][v]);
}

INLINE void pass_of_floats(Pass *pass, const Storage storage, const int rows, const int vectors) {
    const int size = storage == AS_FLOAT32 ? 4 : 2, first = pass->first_vector * LANES, block = pass->matrix->block;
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
                const char *from = weights + (column * PANEL + v * LANES) * size;
                Floats weight = storage == AS_FLOAT32    ? load((const float *)from)
                                : storage == AS_BFLOAT16 ? load_bfloat16(from)
                                                         : load_float16(from);
                UNROLLED(row, rows) totals[row][v] = fused(weight, splat(x[row * stride + column]), totals[row][v]);
            }
        }
    }
    UNROLLED(row, rows) UNROLLED(v, vectors) store(&pass->results[row][first + v * LANES], totals[row][v]);
}

INLINE int vectors_at_once(int rows) { return rows == 1 ? MAX_VECTORS : MIN(PANEL_VECTORS, (int)WIDE); }

INLINE void pass_with(Pass *pass, const Storage storage, const int rows) {
    if (storage == AS_INT4 || storage == AS_INT8) pass_of_integers(pass, storage, rows, vectors_at_once(rows));
    else pass_of_floats(pass, storage, rows, vectors_at_once(rows));
}

/* A function for each storage, with a loop for each count of rows. */
#define DEFINE_PASS(storage)                                    \
    static TARGET void pass_##storage(Pass *pass, int rows) {   \
        switch (rows) {                                         \
        case 1: pass_with(pass, storage, 1); break;             \
        case 2: pass_with(pass, storage, 2); break;             \
        case 3: pass_with(pass, storage, 3); break;             \
        default: pass_with(pass, storage, MAX_ROWS);            \
        }                                                       \
    }
DEFINE_PASS(AS_INT4)
DEFINE_PASS(AS_INT8)
DEFINE_PASS(AS_FLOAT32)
DEFINE_PASS(AS_BFLOAT16)
DEFINE_PASS(AS_FLOAT16)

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
    static void (*const PASSES[])(Pass *, int) = {pass_AS_INT4, pass_AS_INT8, pass_AS_FLOAT32, pass_AS_BFLOAT16,
                                                  pass_AS_FLOAT16};
    const Matrix *matrix = product->matrix;
    Pass pass;
    pass.matrix = matrix;
    pass.panel = matrix->panels + panel * matrix->panel_bytes;
    pass.x_stride = product->x_stride;

    /* Several passes share the fetching of the next panel, so that memory is never idle. */
    int count = (int)(end_row - first_row), blocks = (int)divide_up(matrix->columns, matrix->block);
    int passes = (int)divide_up(count, MAX_ROWS) * (PANEL_VECTORS / vectors_at_once(count));
    pass.fetch = (uintptr_t)pass.panel + (passes == 1 ? FETCH_DISTANCE : matrix->panel_bytes);
    pass.fetch_bytes = (int)round_up(divide_up(matrix->block_bytes, passes), LINE);
    pass.is_fleeting = passes == 1 && gains_by_bypassing();
    uintptr_t fetch_end = pass.fetch + matrix->panel_bytes;

    for (int64_t row = first_row; row < end_row; row += MAX_ROWS) {
        int rows = (int)MIN(MAX_ROWS, end_row - row);
        pass.x = product->x + row * product->x_stride;
        for (pass.first_vector = 0; pass.first_vector < PANEL_VECTORS; pass.first_vector += vectors_at_once(rows)) {
            PASSES[matrix->storage](&pass, rows);
            pass.fetch += (uintptr_t)blocks * pass.fetch_bytes;
            if (pass.fetch >= fetch_end) pass.fetch_bytes = 0;
        }
        for (int each = 0; each < rows; each++) {
            finish(product, panel, pass.results[each], product->out + (row + each) * product->out_width);
        }
    }
}
