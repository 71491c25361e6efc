/* A step's weights, laid out in panels when the graph loads. The bundle keeps the one copy that stock kernels read. */
#pragma once

#include "chain.h"
#include "slabs.h"

/* A matrix as the bundle has it. A tensor that it lacks has no data. */
typedef struct {
    Tensor weight, scales, zeros;
} Stored;

typedef struct {
    Matrix matrix;
    const void *values, *scales, *zeros; /* what it was made from */
    Slab *slab;
    atomic_int users;
} Packed;

/* From the attributes `weight`, which is floats [rows, columns] or MatMulNBits' bytes; for those, `scales`, `bits`
 * and perhaps `zeros`; and `shared`, which is 1 on both of two steps that read one matrix. Floats keep 16 bits if that
 * loses nothing. The names `weight`, `scales` and `zeros` end in `suffix`. */
Packed *pack_matrix(Chain *, Node *, Gate, const char *suffix);
/* The same tensors, checked and left as they are. The matrix describes them, and has no panels. */
bool read_matrix(Chain *, Node *, Matrix *, Stored *);
/* From the attribute `gate`. */
Gate gate_of(Node *);
void release_matrix(Packed *);
/* Of a matrix with no gate. */
void unpack_row(const Matrix *, int64_t row, float *out);
/* Of what `read_matrix` gave. */
void read_row(const Matrix *, const Stored *, int64_t row, float *out);

float float_at(const char *floats, Storage, int64_t at);

/* What a tensor of floats must be, given what it is. */
static inline int float_type(const Tensor *tensor) {
    return tensor->type == FLOAT16 || tensor->type == BFLOAT16 ? tensor->type : FLOAT32;
}

static inline Storage storage_of(const Tensor *floats) {
    return floats->type == FLOAT32 ? AS_FLOAT32 : floats->type == FLOAT16 ? AS_FLOAT16 : AS_BFLOAT16;
}

static inline bool is_quantized(const Matrix *matrix) {
    return matrix->storage == AS_INT4 || matrix->storage == AS_INT8;
}

/* Of a row of activations, as the matrix's kernel reads it. */
static inline int64_t factor_bytes(const Matrix *matrix) {
    if (!is_quantized(matrix)) return matrix->columns * (int64_t)sizeof(float);
    return round_up(matrix->columns + matrix->columns / matrix->block * (int64_t)sizeof(BlockOfActivations), LINE);
}

static inline int64_t result_width(const Matrix *matrix) {
    return matrix->gate == NO_GATE ? matrix->rows : matrix->rows / 2;
}

static inline int64_t panel_count(const Matrix *matrix) {
    return matrix->gate == NO_GATE ? divide_up(matrix->rows, PANEL) : divide_up(matrix->rows / 2, PANEL / 2);
}

/* The row at a place in the panels, or -1 where the last panel has none. */
static inline int64_t row_at(const Matrix *matrix, int64_t place) {
    if (matrix->gate == NO_GATE) return place < matrix->rows ? place : -1;
    int64_t half = matrix->rows / 2, row = place / PANEL * (PANEL / 2) + place % (PANEL / 2);
    return row >= half ? -1 : place % PANEL < PANEL / 2 ? row : half + row;
}
