#include "matrix.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "../isa/half.h"

enum {
    FLOAT_BLOCK = 8,      /* columns of floats between fetches */
    MAX_BLOCK = 1024,     /* a block's sum must be exact in float32 */
    READ_AT_ONCE = 1 << 22 /* bytes of the source that are in memory beside the panels */
};

/* A session makes its steps one after another on one thread. The first of two that share a matrix leaves it here. */
static _Thread_local Packed *offered;

static int64_t size_of(const Tensor *tensor) { return tensor->type == FLOAT32 ? 4 : tensor->type == UINT8 ? 1 : 2; }

static bool is_bfloat16(float value) { return !(bits_of_float(value) & 0xffff); }

static bool is_float16(float value) {
    return fabsf(value) <= 65504 && bits_of_float(float_of_float16(float16_of_float(value))) == bits_of_float(value);
}

static inline bool all_are(bool (*test)(float), const Tensor *weight, const Mapping *source) {
    const float *values = weight->data;
    for (int64_t start = 0, step = READ_AT_ONCE / sizeof(float); start < weight->count; start += step) {
        if (start) let_go(source);
        for (int64_t at = start; at < MIN(start + step, weight->count); at++) {
            if (!test(values[at])) return false;
        }
    }
    return true;
}

/* With no `source`, float32 stays as it is. */
static bool describe_floats(Node *node, const Tensor *weight, const Mapping *source, Matrix *matrix) {
    if (!HAS_FORM(node, weight, "weight", float_type(weight), ANY, ANY)) return false;
    if (weight->type != FLOAT32 || !source) matrix->storage = storage_of(weight);
    else if (all_are(is_bfloat16, weight, source)) matrix->storage = AS_BFLOAT16;
    else matrix->storage = all_are(is_float16, weight, source) ? AS_FLOAT16 : AS_FLOAT32;

    int column_bytes = PANEL * (matrix->storage == AS_FLOAT32 ? 4 : 2);
    matrix->columns = weight->shape[1];
    matrix->block = FLOAT_BLOCK;
    matrix->block_bytes = FLOAT_BLOCK * column_bytes;
    matrix->panel_bytes = matrix->columns * column_bytes;
    return true;
}

static bool describe_integers(Node *node, const Isa *isa, const Stored *stored, Matrix *matrix) {
    const Tensor *weight = &stored->weight, *scales = &stored->scales, *zeros = &stored->zeros;
    int64_t bits = int_attribute(node, "bits", 4, 8, 8);
    if (!HAS_FORM(node, weight, "weight", UINT8, ANY, ANY, ANY)) return false;
    int64_t blocks = weight->shape[1], block = weight->shape[2] * 8 / bits;
    if (!HAS_FORM(node, scales, "scales", float_type(scales), weight->shape[0], blocks)) return false;
    if (bits % 4 || block % GROUP || block > MAX_BLOCK || blocks * block > MAX_SIZE) {
        return fail(node, "weight must have 4 or 8 bits, in blocks of a multiple of %d up to %d", GROUP, MAX_BLOCK);
    }
    if (zeros->data && !HAS_FORM(node, zeros, "zeros", UINT8, weight->shape[0], divide_up(blocks * bits, 8))) {
        return false;
    }
    matrix->has_zeros = zeros->data;
    matrix->of_scales = storage_of(scales);
    matrix->storage = bits == 4 ? AS_INT4 : AS_INT8;
    matrix->zero = bits == 4 ? 8 : isa->signed_weights ? 0 : 128;
    matrix->columns = blocks * block;
    matrix->block = (int)block;
    matrix->scale_bytes = (int)size_of(scales);
    matrix->block_bytes = PANEL * (matrix->scale_bytes + matrix->has_zeros + (int)weight->shape[2]);
    matrix->panel_bytes = blocks * matrix->block_bytes;
    return true;
}

static void pack_floats(const Matrix *matrix, const Tensor *weight, int64_t row, char *panel, int place) {
    const float *wide = (const float *)weight->data + (weight->type == FLOAT32 ? row * matrix->columns : 0);
    const uint16_t *narrow = (const uint16_t *)weight->data + row * matrix->columns;
    for (int64_t column = 0, at = place; column < matrix->columns; column++, at += PANEL) {
        if (matrix->storage == AS_FLOAT32) ((float *)panel)[at] = wide[column];
        else if (weight->type != FLOAT32) ((uint16_t *)panel)[at] = narrow[column];
        else if (matrix->storage == AS_FLOAT16) ((uint16_t *)panel)[at] = float16_of_float(wide[column]);
        else ((uint16_t *)panel)[at] = (uint16_t)(bits_of_float(wide[column]) >> 16);
    }
}

/* Eight nibbles in the order 0 1 2 3 4 5 6 7 become 0 4 1 5 2 6 3 7. */
static uint32_t interleave_nibbles(uint32_t word) {
    uint32_t change = (word ^ word >> 8) & 0x0000ff00;
    word ^= change | change << 8;
    change = (word ^ word >> 4) & 0x00f000f0;
    return word ^ (change | change << 4);
}

/* The bundle's value for 0 if it has no zero points. */
static int middle_of(const Matrix *matrix) { return matrix->storage == AS_INT4 ? 8 : 128; }

/* A row of 4-bit zero points is padded to whole bytes. */
static int zero_at(const Matrix *matrix, const uint8_t *zeros, int64_t row, int64_t block) {
    int64_t blocks = matrix->columns / matrix->block;
    if (!zeros) return middle_of(matrix);
    if (matrix->storage == AS_INT8) return zeros[row * blocks + block];
    return zeros[row * divide_up(blocks, 2) + block / 2] >> block % 2 * 4 & 15;
}

static void pack_integers(const Matrix *matrix, const Packed *from, int64_t row, char *panel, int place) {
    int64_t blocks = matrix->columns / matrix->block;
    int words = matrix->block / (matrix->storage == AS_INT4 ? 8 : 4), scale_bytes = matrix->scale_bytes;
    const char *values = (const char *)from->values + row * blocks * words * 4;
    const char *scales = (const char *)from->scales + row * blocks * scale_bytes;
    uint32_t flip = matrix->zero ? 0 : 0x80808080;
    for (int64_t block = 0; block < blocks; block++, panel += matrix->block_bytes) {
        memcpy(panel + place * scale_bytes, scales + block * scale_bytes, scale_bytes);
        if (matrix->has_zeros) {
            panel[PANEL * scale_bytes + place] = (char)(zero_at(matrix, from->zeros, row, block) - middle_of(matrix));
        }
        uint32_t *to = (uint32_t *)(panel + PANEL * (scale_bytes + matrix->has_zeros)) + place;
        for (int at = 0; at < words; at++, values += 4) {
            uint32_t word;
            memcpy(&word, values, sizeof word);
            to[at * PANEL] = matrix->storage == AS_INT4 ? interleave_nibbles(word) : word ^ flip;
        }
    }
}

static Packed *pack(Node *node, const Isa *isa, const Stored *stored, Gate gate) {
    const Tensor *weight = &stored->weight, *scales = &stored->scales;
    Mapping values = mapping_of(weight->data, weight->count * size_of(weight));
    Mapping factors = mapping_of(scales->data, scales->count * size_of(scales));
    Mapping zeros = mapping_of(stored->zeros.data, stored->zeros.count);
    Matrix matrix = {.rows = weight->shape[0], .gate = gate};
    if (!(scales->data ? describe_integers(node, isa, stored, &matrix)
                       : describe_floats(node, weight, &values, &matrix))) {
        return NULL;
    }
    Packed *packed = allocate(node, 1, sizeof *packed);
    if (!packed) return NULL;
    int64_t panels = panel_count(&matrix), read_at_once = divide_up(READ_AT_ONCE, matrix.panel_bytes);
    if (!(matrix.panels = take_from_slab(panels * matrix.panel_bytes, &packed->slab))) {
        free(packed);
        fail(node, "out of memory");
        return NULL;
    }
    *packed = (Packed){matrix, weight->data, scales->data, stored->zeros.data, packed->slab, 1};
    for (int64_t panel = 0; panel < panels; panel++) {
        for (int place = 0; place < PANEL; place++) {
            int64_t row = row_at(&matrix, panel * PANEL + place);
            char *to = matrix.panels + panel * matrix.panel_bytes;
            if (row >= 0 && scales->data) pack_integers(&matrix, packed, row, to, place);
            else if (row >= 0) pack_floats(&matrix, weight, row, to, place);
        }
        if ((panels - 1 - panel) % read_at_once == 0) {
            let_go(&values);
            let_go(&factors);
            let_go(&zeros);
        }
    }
    return packed;
}

static void drop(Packed *packed) {
    if (!packed || atomic_fetch_sub(&packed->users, 1) > 1) return;
    leave_slab(packed->slab);
    free(packed);
}

static bool constant_named(Chain *chain, Node *node, const char *stem, const char *suffix, bool is_optional,
                           Tensor *tensor) {
    char name[24];
    snprintf(name, sizeof name, "%s%s", stem, suffix);
    int index = input_named(chain, node, name);
    return index < 0 && is_optional ? !has_failed(node) : get_constant(node, index, name, tensor);
}

Gate gate_of(Node *node) {
    static const char *const GATES[] = {[SILU] = "silu", [GELU_TANH] = "gelu_tanh"};
    return choice_attribute(node, "gate", GATES, LENGTH(GATES));
}

static bool read_tensors(Chain *chain, Node *node, const char *suffix, Stored *stored) {
    *stored = (Stored){0};
    if (!constant_named(chain, node, "weight", suffix, false, &stored->weight)) return false;
    return stored->weight.type != UINT8 || (constant_named(chain, node, "scales", suffix, false, &stored->scales) &&
                                            constant_named(chain, node, "zeros", suffix, true, &stored->zeros));
}

bool read_matrix(Chain *chain, Node *node, Matrix *matrix, Stored *stored) {
    if (!read_tensors(chain, node, "", stored)) return false;
    *matrix = (Matrix){.rows = stored->weight.shape[0], .gate = NO_GATE};
    return stored->scales.data ? describe_integers(node, isa_of(chain), stored, matrix)
                               : describe_floats(node, &stored->weight, NULL, matrix);
}

Packed *pack_matrix(Chain *chain, Node *node, Gate gate, const char *suffix) {
    Stored stored;
    if (!read_tensors(chain, node, suffix, &stored)) return NULL;
    if (gate != NO_GATE && stored.weight.shape[0] % 2) {
        fail(node, "with a gate, weight must have an even number of rows");
    }
    bool is_shared = int_attribute(node, "shared", 0, gate == NO_GATE, 0);
    if (has_failed(node)) return NULL;
    if (!is_shared) return pack(node, isa_of(chain), &stored, gate);

    Packed *found = offered;
    offered = NULL;
    if (found && found->values == stored.weight.data && found->scales == stored.scales.data &&
        found->zeros == stored.zeros.data) {
        return found;
    }
    drop(found);
    if ((offered = pack(node, isa_of(chain), &stored, gate))) offered->users++;
    return offered;
}

void release_matrix(Packed *packed) {
    if (packed && packed == offered) { /* its session failed to load */
        offered = NULL;
        atomic_fetch_sub(&packed->users, 1);
    }
    drop(packed);
}

float float_at(const char *floats, Storage storage, int64_t at) {
    if (storage == AS_FLOAT32) return ((const float *)floats)[at];
    uint16_t bits = ((const uint16_t *)floats)[at];
    return storage == AS_FLOAT16 ? float_of_float16(bits) : float_of_bfloat16(bits);
}

void unpack_row(const Matrix *matrix, int64_t row, float *out) {
    const char *panel = matrix->panels + row / PANEL * matrix->panel_bytes;
    int place = row % PANEL;
    if (!is_quantized(matrix)) {
        for (int64_t column = 0; column < matrix->columns; column++) {
            out[column] = float_at(panel, matrix->storage, column * PANEL + place);
        }
        return;
    }
    for (int64_t start = 0; start < matrix->columns; start += matrix->block, panel += matrix->block_bytes) {
        float scale = float_at(panel, matrix->of_scales, place);
        int own_zero = matrix->has_zeros ? (int8_t)panel[PANEL * matrix->scale_bytes + place] : 0;
        const uint8_t *bytes = (const uint8_t *)panel + PANEL * (matrix->scale_bytes + matrix->has_zeros) + place * 4;
        for (int at = 0; at < matrix->block; at++) {
            int value = matrix->storage == AS_INT4 ? bytes[at / 8 * PANEL * 4 + at % 4] >> (at & 4) & 15
                                                   : bytes[at / 4 * PANEL * 4 + at % 4];
            out[start + at] = (float)((int8_t)(value - matrix->zero) - own_zero) * scale;
        }
    }
}

void read_row(const Matrix *matrix, const Stored *stored, int64_t row, float *out) {
    const Tensor *weight = &stored->weight;
    int64_t first = row * matrix->columns;
    if (!is_quantized(matrix)) {
        for (int64_t at = 0; at < matrix->columns; at++) out[at] = float_at(weight->data, matrix->storage, first + at);
        return;
    }
    const uint8_t *bytes = weight->data;
    for (int64_t start = first; start < first + matrix->columns; start += matrix->block) {
        float scale = float_at(stored->scales.data, matrix->of_scales, start / matrix->block);
        int zero = zero_at(matrix, stored->zeros.data, row, (start - first) / matrix->block);
        for (int64_t at = start; at < start + matrix->block; at++) {
            int value = matrix->storage == AS_INT4 ? bytes[at / 2] >> at % 2 * 4 & 15 : bytes[at];
            *out++ = (float)(value - zero) * scale;
        }
    }
}
