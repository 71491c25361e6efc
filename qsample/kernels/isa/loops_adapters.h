/* The two halves of an adapter's update: x shrinks to a few values, and those expand to the results. */
#pragma once

#include "fetch.h"

enum {
    SHRUNK_RANKS = 4,                  /* rows of A at once */
    SHRUNK_ROWS = PARTS == 1 ? 4 : 1,  /* of activations at once */
    EXPANDED_ROWS = MAX(1, 8 / PARTS), /* likewise */
};

/* A tile that ends past the last row of A repeats that row. Meanwhile the next tile is fetched. */
INLINE void shrink_tile(const Shrinking *of, const Storage storage, int first, int first_row, const int rows) {
    const Lora *lora = of->lora;
    const int size = bytes_of(storage);
    const int64_t columns = of->columns, row_bytes = round_up(columns, GROUP) * size;
    const char *a[SHRUNK_RANKS];
    uintptr_t ahead = (uintptr_t)lora->a + (first + SHRUNK_RANKS) * row_bytes;
    Floats sums[SHRUNK_ROWS][SHRUNK_RANKS][PARTS];
    UNROLLED(rank, SHRUNK_RANKS) {
        a[rank] = lora->a + MIN(first + rank, lora->rank - 1) * row_bytes;
        UNROLLED(row, rows) UNROLLED(part, PARTS) sums[row][rank][part] = splat(0);
    }
    for (int64_t start = 0; start < columns; start += GROUP) {
        for (int at = 0; !first_row && at < SHRUNK_RANKS * GROUP * size; at += LINE, ahead += LINE) {
            fetch_line((const void *)ahead, false);
        }
        UNROLLED(part, PARTS) {
            int64_t at = start + part * LANES;
            Floats x[SHRUNK_ROWS];
            UNROLLED(row, rows) x[row] = load_some(of->x[first_row + row], at, columns, 0);
            UNROLLED(rank, SHRUNK_RANKS) {
                Floats weights = load_as(storage, a[rank] + at * size);
                UNROLLED(row, rows) sums[row][rank][part] = fused(weights, x[row], sums[row][rank][part]);
            }
        }
    }
    UNROLLED(row, rows) UNROLLED(rank, SHRUNK_RANKS) {
        int at = MIN(first + rank, lora->rank - 1);
        of->out[first_row + row][at] = sum_of_group(sums[row][rank]) * lora->scales[at];
    }
}

INLINE void shrink_as(const Shrinking *of, const Storage storage) {
    for (int first = of->first; first < of->end; first += SHRUNK_RANKS) {
        int row = 0;
        for (; row + SHRUNK_ROWS <= of->rows; row += SHRUNK_ROWS) shrink_tile(of, storage, first, row, SHRUNK_ROWS);
        for (; row < of->rows; row++) shrink_tile(of, storage, first, row, 1);
    }
}

static TARGET void shrink(const Shrinking *of) {
    if (of->lora->storage == AS_FLOAT32) shrink_as(of, AS_FLOAT32);
    else if (of->lora->storage == AS_BFLOAT16) shrink_as(of, AS_BFLOAT16);
    else shrink_as(of, AS_FLOAT16);
}

INLINE void expand_rows(const Lora *lora, const Storage storage, Band band, const float *shrunk, int64_t stride,
                        const int rows, float *out) {
    const int size = bytes_of(storage);
    const char *b = lora->b + (int64_t)band.at * GROUP * size;
    Floats totals[EXPANDED_ROWS][PARTS];
    UNROLLED(row, rows) UNROLLED(part, PARTS) totals[row][part] = splat(0);
    for (int rank = band.first; rank < band.first + band.count; rank++, b += GROUP * size) {
        UNROLLED(part, PARTS) {
            Floats weights = load_as(storage, b + part * LANES * size);
            UNROLLED(row, rows) {
                totals[row][part] = fused(weights, splat(shrunk[row * stride + rank]), totals[row][part]);
            }
        }
    }
    UNROLLED(row, rows) UNROLLED(part, PARTS) {
        float *to = out + row * PANEL + part * LANES;
        store(to, load(to) + totals[row][part]);
    }
}

INLINE void expand_as(const Lora *lora, const Storage storage, int64_t panel, const float *shrunk, int64_t stride,
                      int rows, float (*results)[PANEL]) {
    for (int half = 0; half < PANEL / GROUP; half++) {
        Band band = lora->bands[panel * (PANEL / GROUP) + half];
        int row = band.count ? 0 : rows;
        for (; row + EXPANDED_ROWS <= rows; row += EXPANDED_ROWS) {
            expand_rows(lora, storage, band, shrunk + row * stride, stride, EXPANDED_ROWS, results[row] + half * GROUP);
        }
        for (; row < rows; row++) {
            expand_rows(lora, storage, band, shrunk + row * stride, stride, 1, results[row] + half * GROUP);
        }
    }
}

static TARGET void expand(const Lora *lora, int64_t panel, const float *shrunk, int64_t stride, int rows,
                          float (*results)[PANEL]) {
    if (lora->storage == AS_FLOAT32) expand_as(lora, AS_FLOAT32, panel, shrunk, stride, rows, results);
    else if (lora->storage == AS_BFLOAT16) expand_as(lora, AS_BFLOAT16, panel, shrunk, stride, rows, results);
    else expand_as(lora, AS_FLOAT16, panel, shrunk, stride, rows, results);
}

/* The row after those from `row` on that have its adapter. */
INLINE int64_t end_of_adapter(const Adapted *adapted, int64_t row, int64_t end_row) {
    int64_t end = row + 1;
    while (end < end_row && adapted->adapters[end] == adapted->adapters[row]) end++;
    return end;
}

/* Ask memory for what `expand_all` will read. */
INLINE void fetch_bands(const Adapted *adapted, int64_t panel, int64_t first_row, int64_t end_row) {
    for (int64_t row = first_row; row < end_row; row = end_of_adapter(adapted, row, end_row)) {
        const Lora *lora = lora_of(adapted, row);
        for (int half = 0; lora && half < PANEL / GROUP; half++) {
            Band band = lora->bands[panel * (PANEL / GROUP) + half];
            int64_t size = GROUP * bytes_of(lora->storage);
            for (int at = 0; at < band.count * size; at += LINE) fetch_line(lora->b + band.at * size + at, false);
        }
    }
}

INLINE void expand_all(const Adapted *adapted, int64_t panel, int64_t first_row, int64_t end_row,
                       float (*results)[PANEL]) {
    for (int64_t row = first_row, end; row < end_row; row = end) {
        end = end_of_adapter(adapted, row, end_row);
        const Lora *lora = lora_of(adapted, row);
        const float *shrunk = adapted->shrunk + row * adapted->stride;
        if (lora) expand(lora, panel, shrunk, adapted->stride, (int)(end - row), results + (row - first_row));
    }
}
