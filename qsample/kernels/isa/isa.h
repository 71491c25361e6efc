/* The inner loops, compiled once for each instruction set from the same text (loops_*.h).
 *
 * They give the same bits everywhere, and for any shape of step. A lane of a vector is an output of its own, whose
 * terms are added in one order. Where a row must be summed across lanes, it is in GROUP lanes and then by halves,
 * however many the hardware has. Nothing calls the system's exp or log, and the compiler may not fuse or reorder. */
#pragma once

#include "../node.h"

enum {
    GROUP = 16,   /* floats */
    PANEL = 32,   /* rows of a matrix that are stored together */
    CHUNK = 64,   /* most rows of activations that pass a panel together, so that they stay in the cache for the next */
    MAX_QUERIES = 6, /* in one pass over keys or values */
    COLLECTED_AT_ONCE = 64,
    CLASSES = 512,
    MAX_SHRUNK = 16, /* rows of activations that pass an adapter's A together */
};

typedef enum { AS_INT4, AS_INT8, AS_FLOAT32, AS_BFLOAT16, AS_FLOAT16 } Storage;
/* A matrix takes the first two. */
typedef enum { NO_GATE = -1, SILU, GELU_TANH, GELU, SIGMOID, CLAMPED_SILU, TANH, EXP } Gate;

typedef struct {
    Gate gate;
    float alpha, limit; /* of CLAMPED_SILU: how steep it is, and the bound on its inputs */
} Gating;

/* A matrix [rows, columns] in panels, each of which is read from its start to its end.
 *
 * Floats: for each column, a value for each row.
 * Integers: for each block of columns, a scale for each row; with zero points, a signed byte for each row, which is
 * added to `zero`; then for each four columns, four bytes for each row. In four bits those are the low halves of the
 * bytes, and the next four columns are the high ones.
 * With a gate, a panel's first half is rows of the gate's projection, and its second those that they multiply. */
typedef struct {
    char *panels;
    int64_t rows, columns, panel_bytes;
    Storage storage;
    int block, block_bytes; /* columns, and what a panel has of them */
    int scale_bytes, zero;  /* of integers. `zero` is the stored value that stands for 0 */
    Storage of_scales;
    bool has_zeros; /* whether each row of a block has a zero point of its own */
    Gate gate;
} Matrix;

/* A row of activations in 8 bits is its values, then one of these for each block. */
typedef struct {
    float scale;
    int32_t offset; /* what makes up for the weights' `zero`, or with zero points for a zero of 1 */
} BlockOfActivations;

/* What an adapter adds to GROUP places of a panel: the shrunk values from `first` on, times b's rows from `at`. */
typedef struct {
    int32_t first, count, at;
} Band;

/* One adapter's update of a matrix. x shrinks to (A x) * scales, and that expands to the results, band by band. */
typedef struct {
    const char *a; /* [rank, the matrix's columns, padded with zeros to whole groups] */
    const char *b; /* [any, GROUP] */
    const float *scales;
    const Band *bands; /* in the panels' order */
    int rank;
    Storage storage; /* of a and b */
} Lora;

/* The rows of A from `first` to `end`, times some rows of activations. */
typedef struct {
    const Lora *lora;
    const float *x[MAX_SHRUNK];
    float *out[MAX_SHRUNK];
    int64_t columns;
    int rows, first, end;
} Shrinking;

/* The adapters of a product's rows, once those have shrunk. */
typedef struct {
    const Lora *loras;
    const int32_t *adapters; /* by row: an index into `loras`, or -1 */
    const float *shrunk;
    int64_t stride; /* floats */
} Adapted;

/* NULL if the row has no adapter, or one that leaves this matrix alone. */
static inline const Lora *lora_of(const Adapted *adapted, int64_t row) {
    const Lora *lora = adapted->adapters[row] < 0 ? NULL : &adapted->loras[adapted->adapters[row]];
    return lora && lora->rank ? lora : NULL;
}

typedef struct {
    const Matrix *matrix;
    const Adapted *adapted; /* or NULL */
    const float *bias; /* in the panels' order, or NULL */
    const char *x;     /* floats, or for an integer matrix what `quantize` wrote */
    int64_t x_stride;  /* bytes */
    float *out;
    int64_t out_width;
} Product;

/* out[row][j] += sum over k of a[row][k] * b[k][j], for j in `groups` groups. Strides count values. */
typedef struct {
    const float *a[MAX_QUERIES];
    const void *b;
    Storage storage; /* of b: float32, float16 or signed bytes */
    float *out;
    int64_t b_stride, b_group_stride, out_stride;
    int rows, depth, groups;
    bool from_zero;
    const char *next; /* what will be read once after b, or NULL. As much of it is fetched meanwhile */
} Accumulation;

/* Tempered weights: exp((x - peak) / temperature) where x is above `floor`, and otherwise 0. */
typedef struct {
    float peak, temperature, floor;
} Weighing;

typedef struct {
    const char *name;
    bool signed_weights; /* whether 8-bit weights are stored with a `zero` of 0, and not of 128 */

    void (*quantize)(const Matrix *, const float *x, char *out);
    void (*multiply)(const Product *, int64_t panel, int64_t first_row, int64_t end_row);
    void (*shrink)(const Shrinking *);
    /* Add a panel's part of the update to the results of `rows` rows, whose shrunk values are `stride` floats apart. */
    void (*expand)(const Lora *, int64_t panel, const float *shrunk, int64_t stride, int rows, float (*results)[PANEL]);
    /* `weight` may be NULL. */
    void (*normalize)(const float *x, const float *weight, float epsilon, int64_t count, float *out);
    /* out = x less its mean. */
    void (*centre)(const float *x, int64_t count, float *out);
    /* `factor` may be NULL. */
    void (*gate)(Gating, const float *x, const float *factor, int64_t count, float *out);
    void (*add)(const float *a, const float *b, int64_t count, float *out);
    void (*times)(const float *a, const float *b, int64_t count, float *out);
    /* Round whole groups to the nearest float16. What is too large becomes NaN, so that it cannot go unseen. */
    void (*narrow)(const float *x, int64_t count, uint16_t *out);
    /* out = out * keep + x * take, for whole groups. */
    void (*blend)(float *out, float keep, const float *x, float take, int64_t count);
    void (*rotate)(float *x, const float *cos, const float *sin, int half);
    void (*accumulate)(const Accumulation *);
    /* Turn the scores from `first` to `end` into weights with a peak of 1, and the rest of their groups into 0. */
    void (*soften)(float *scores, int first, int end, float scale, float softcap, float *peak, float *sum);

    /* The largest of each `width` values, and of each of CLASSES sets that share the values out, so that neighbours
     * are in different sets. False if there is a NaN. */
    bool (*survey)(const float *x, int64_t count, int width, float *of_blocks, float *of_classes);
    int (*count_at_least)(const float *x, int count, float least);
    /* Append the indices from *next on whose x is at least `least`, while there is room for COLLECTED_AT_ONCE. */
    int (*collect)(const float *x, int64_t count, int64_t *next, float least, int32_t *indices, int room);
    void (*weigh)(const float *x, int64_t count, Weighing, float *out);
    /* The total weight of each `width` values, which is whole groups. */
    void (*weigh_blocks)(const float *x, int64_t count, Weighing, int width, float *totals);
} Isa;

extern const Isa PLAIN, AVX2, AVX512BW, AVX512, NEON;

/* The best that this CPU has, or else the one that QSAMPLE_ISA names. */
const Isa *choose_isa(Node *node);
