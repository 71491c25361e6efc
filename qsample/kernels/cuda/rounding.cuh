/* Round activations to 8 bits in blocks, as `quantize` in isa/loops_linear.h. */
#pragma once

#include "functions.cuh"

/* The rounding of one block. Its scale is NaN unless every value is finite. */
struct Rounding {
    float factor, scale;

    /* From the largest `size_of` among its values. */
    DEVICE explicit Rounding(unsigned size_bits) {
        float size = __uint_as_float(size_bits);
        bool counts = size > 0x1.4484bep-100f;
        factor = counts ? 127.f / size : 0;
        scale = !(size < INFINITE) ? NOT_A_NUMBER : counts ? size / 127.f : 0;
    }

    static DEVICE unsigned size_of(float value) { return __float_as_uint(value) & 0x7fffffff; }
    DEVICE unsigned byte_of(float value) const { return __float_as_uint(fmaf(value, factor, ROUNDER)) & 0xff; }
};

/* A rounded row is its bytes, and then a scale for each block. */
template <class Op>
constexpr int ROUNDED_BYTES = divide_up(Op::columns + 4 * (Op::columns / Op::block), 16) * 16;

template <class Op>
DEVICE float scale_of_block(const char *rounded, int block) {
    return ((const float *)(rounded + Op::columns))[block];
}

/* The byte that holds the zero point of a block of a matrix's row. A row of 4-bit ones is padded to whole bytes. */
template <class Op>
DEVICE unsigned char byte_of_zero(const void *zeros, Offset row, int block) {
    constexpr int ROW_BYTES = divide_up(Op::columns / Op::block * Op::bits, 8);
    return ((const unsigned char *)zeros)[row * ROW_BYTES + block * Op::bits / 8];
}

template <class Op>
DEVICE int zero_in(unsigned char byte, int block) {
    return Op::bits == 4 ? byte >> block % 2 * 4 & 15 : byte;
}

/* Round the eight values from the column `at` on. Neighbouring lanes bring the rest of their block.
 * For 4-bit weights the even columns go first, as they do when a word of those is taken apart. */
template <class Op>
DEVICE void round_eight(const Pack<float, 8> &values, int at, char *rounded) {
    unsigned size = 0;
    UNROLL for (int each = 0; each < 8; each++) size = max(size, Rounding::size_of(values.items[each]));
    Rounding rounding(largest_of_lanes<Op::block / 8>(size));
    Pack<unsigned, 2> words = {};
    UNROLL for (int each = 0; each < 8; each++) {
        int place = Op::bits == 4 ? each % 2 * 4 + each / 2 : each;
        words.items[place / 4] |= rounding.byte_of(values.items[each]) << place % 4 * 8;
    }
    *(Pack<unsigned, 2> *)(rounded + at) = words;
    if (at % Op::block == 0) ((float *)(rounded + Op::columns))[at / Op::block] = rounding.scale;
}

/* Round `rows` rows with the whole block of threads. `row_at` gives each one's floats. */
template <class Op, int AT_ONCE, class Rows>
DEVICE void round_rows(int rows, Rows row_at, char *rounded) {
    constexpr int ACROSS = Op::columns / 8;
    auto load = [&](int item) { return ((const Pack<float, 8> *)row_at(item / ACROSS))[item % ACROSS]; };
    in_batches<AT_ONCE>(threadIdx.x, rows * ACROSS, blockDim.x, load, [&](int item, const Pack<float, 8> &values) {
        round_eight<Op>(values, item % ACROSS * 8, rounded + item / ACROSS * ROUNDED_BYTES<Op>);
    });
}
