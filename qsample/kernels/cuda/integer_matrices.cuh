/* Products with 4-bit and 8-bit weights, as `pass_of_integers` in isa/loops_linear.h.
 *
 * A block's integer sum is exact, so the tensor cores may take it in any order. Only the chain over a row's blocks has
 * an order. */
#pragma once

#include "products.cuh"
#include "rounding.cuh"

template <class Op>
struct Integers {
    static constexpr int BLOCKS = Op::columns / Op::block, ROW_BYTES = Op::columns * Op::bits / 8;
    static constexpr int PASSES = Op::block / 32; /* through the tensor core, for one block */
    using Words = Pack<unsigned, PASSES * Op::bits / 4>;
    using Factors = Pack<unsigned, PASSES * 2>;
    struct Weights {
        Words words;
        unsigned char zeros; /* as it is stored, since taking it apart would wait for it */
    };

    /* A lane's quarter of one block of a row. */
    template <class Quarter>
    static DEVICE Quarter quarter(const char *row, int block) {
        return ((const Quarter *)row)[block * 4 + threadIdx.x % 4];
    }

    static DEVICE Weights weights(const Product &product, Offset row, int block) {
        Weights found = {quarter<Words>(product.weight + row * ROW_BYTES, block), 0};
        if constexpr (Op::has_zeros) found.zeros = byte_of_zero<Op>(product.zeros, row, block);
        return found;
    }

    static DEVICE typename Op::Float scale(const Product &product, Offset row, int block) {
        return ((const typename Op::Float *)product.scales)[row * BLOCKS + block];
    }

    /* Eight weights as signed bytes. Four bits become the high half of one, so they count 16 times. */
    static DEVICE uint2 signed_bytes(const Words &weights, int pass) {
        if constexpr (Op::bits == 8) {
            return {weights.items[2 * pass] ^ 0x80808080, weights.items[2 * pass + 1] ^ 0x80808080};
        } else {
            unsigned word = weights.items[pass] ^ 0x88888888;
            return {word << 4 & 0xf0f0f0f0, word & 0xf0f0f0f0};
        }
    }

    /* The sums start from the bits of ROUNDER, which makes a float of them. They stay within 2^22 of it.
     * With zero points they may not, so they start from 0. A product with ones then sums each token's own block. */
    static DEVICE Pack<float, 4> sums(const Weights &low, const Weights &high, const Factors &x, int block) {
        constexpr float UNIT = Op::bits == 4 ? 1 / 16.f : 1;
        constexpr unsigned ONES = 0x01010101;
        constexpr int START = Op::has_zeros ? 0 : ROUNDER_BITS;
        int whole[4] = {START, START, START, START}, of_x[4] = {};
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            uint2 token = {x.items[2 * pass], x.items[2 * pass + 1]};
            multiply_bytes(whole, signed_bytes(low.words, pass), signed_bytes(high.words, pass), token);
            if constexpr (Op::has_zeros) multiply_bytes(of_x, {ONES, ONES}, {ONES, ONES}, token);
        }
        Pack<float, 4> result;
        UNROLL for (int at = 0; at < 4; at++) {
            if constexpr (Op::has_zeros) {
                int zero = zero_in<Op>(at < 2 ? low.zeros : high.zeros, block) - (1 << (Op::bits - 1));
                result.items[at] = (float)((whole[at] >> (8 - Op::bits)) - zero * of_x[at]);
            } else {
                result.items[at] = fmaf(__uint_as_float(whole[at]), UNIT, -ROUNDER * UNIT);
            }
        }
        return result;
    }
};

/* Round a block's own copy of its tokens, which saves a launch. With a norm there is one token. */
template <class Op>
DEVICE const char *round_tokens(const Product &product, const Tokens<Op> &tokens) {
    SHARED(char, rounded, Op::tokens * ROUNDED_BYTES<Op>);
    auto row_at = [&](int token) { return (const float *)product.x + tokens.x_row(token) * Op::columns; };
    if constexpr (Op::has_norm) {
        SHARED(float, x, Op::columns);
        using Four = Pack<float, 4>;
        in_batches<least(4, divide_up(Op::columns / 4, Op::warps * WARP))>(
            threadIdx.x, Op::columns / 4, blockDim.x, [&](int at) { return ((const Four *)row_at(0))[at]; },
            [&](int at, Four values) { ((Four *)x)[at] = values; });
        __syncthreads();
        float factor = norm_factor<Op::columns>([&](int at) { return x[at]; }, Op::epsilon);
        for (int at = threadIdx.x * 8; at < Op::columns; at += blockDim.x * 8) {
            Pack<float, 8> values = *(const Pack<float, 8> *)(product.norm + at);
            UNROLL for (int each = 0; each < 8; each++) values.items[each] *= x[at + each] * factor;
            round_eight<Op>(values, at, rounded);
        }
    } else {
        round_rows<Op, least(4, divide_up(Op::tokens * Op::columns / 8, Op::warps * WARP))>(tokens.count, row_at,
                                                                                            rounded);
    }
    __syncthreads();
    return rounded;
}

/* A tile for up to FEW tokens. In each round the warps share out some blocks, and a thread for each pair of results
 * then adds them in order. Meanwhile the next round's weights are on their way. */
template <class Op>
DEVICE void multiply_few(Product product) {
    using Matrix = Integers<Op>;
    constexpr int EACH = Op::depth, ROUND = Op::warps * EACH, THREADS = Op::warps * WARP, BLOCKS = Matrix::BLOCKS;
    constexpr int SCALES = divide_up(ROUND * TILE, THREADS);
    SHARED(float2, sums, ROUND * Op::tokens * HALF_TILE);
    SHARED(float, of_rows, TILE * (ROUND + 1));
    SHARED(float, of_tokens, ROUND * Op::tokens);
    int thread = threadIdx.x, groups = gridDim.x / Tile<Op>::COUNT, place = thread % WARP / 4;
    int own = thread / WARP * EACH; /* this warp's first block in a round */
    Tile<Op> tile = {(int)blockIdx.x / groups};
    if (Op::has_experts) wait_for_inputs();
    Tokens<Op> tokens(product, blockIdx.x % groups);
    auto row_at = [&](int at) { return tokens.first_weight_row + tile.row(at); };
    auto weights_at = [&](int at) { return product.weight + row_at(at) * Matrix::ROW_BYTES; };

    typename Matrix::Weights low[EACH], high[EACH];
    typename Op::Float scales[SCALES]; /* widening one would wait for it */
    auto fetch = [&](int first) {
        UNROLL for (int each = 0; each < EACH; each++) {
            int block = min(first + own + each, BLOCKS - 1);
            low[each] = Matrix::weights(product, row_at(place), block);
            high[each] = Matrix::weights(product, row_at(place + HALF_TILE), block);
        }
        UNROLL for (int each = 0; each < SCALES; each++) {
            int at = (thread + each * THREADS) % (ROUND * TILE);
            scales[each] = Matrix::scale(product, row_at(at / ROUND), min(first + at % ROUND, BLOCKS - 1));
        }
    };
    if (tokens.count > 0) {
        fetch(0);
        constexpr int FETCHED = ROUND * Op::block * Op::bits / 8;
        UNROLL_BY(1) for (int at = FETCHED + thread / TILE * LINE; at < Matrix::ROW_BYTES;
             at += THREADS / TILE * LINE) {
            prefetch(weights_at(thread % TILE) + at);
        }
        for (int at = thread * WARP; Op::has_norm && at < Op::columns; at += THREADS * WARP) {
            prefetch(product.norm + at);
        }
    }
    if (!wait_if(tokens.count > 0)) return;

    int token = thread / HALF_TILE, adds_at = thread % HALF_TILE;
    auto extras = tile.extras(product, adds_at, tokens.out_row(token));
    const char *rounded = product.x;
    if constexpr (Op::rounds) rounded = round_tokens<Op>(product, tokens);
    auto x_at = [&](int token) {
        return rounded + (Op::rounds ? min(token, tokens.count - 1) : tokens.x_row(token)) * ROUNDED_BYTES<Op>;
    };
    const char *x = x_at(place);
    float low_total = 0, high_total = 0;
    UNROLL_BY(1) for (int first = 0; first < BLOCKS; first += ROUND) {
        typename Matrix::Factors factors[EACH];
        UNROLL for (int each = 0; each < EACH; each++) {
            factors[each] = Matrix::template quarter<typename Matrix::Factors>(x, min(first + own + each, BLOCKS - 1));
        }
        if (first) __syncthreads();
        for (int at = thread; at < ROUND * Op::tokens; at += THREADS) {
            of_tokens[at] = scale_of_block<Op>(x_at(at % Op::tokens), min(first + at / Op::tokens, BLOCKS - 1));
        }
        UNROLL for (int each = 0; each < SCALES; each++) {
            int at = thread + each * THREADS;
            if (at < ROUND * TILE) of_rows[at + at / ROUND] = widened(scales[each]);
        }
        UNROLL for (int each = 0; each < EACH; each++) {
            Pack<float, 4> found = Matrix::sums(low[each], high[each], factors[each], first + own + each);
            UNROLL for (int odd = 0; odd < 2; odd++) {
                int of_token = thread % 4 * 2 + odd, at = ((own + each) * Op::tokens + of_token) * HALF_TILE + place;
                if (of_token < Op::tokens) sums[at] = {found.items[odd], found.items[2 + odd]};
            }
        }
        if (first + ROUND < BLOCKS) fetch(first + ROUND);
        __syncthreads();
        int blocks = token < tokens.count ? min(ROUND, BLOCKS - first) : 0;
        UNROLL_BY(8) for (int block = 0; block < blocks; block++) {
            float2 sum = sums[block * Op::tokens * HALF_TILE + thread];
            float of_token = of_tokens[block * Op::tokens + token];
            low_total = fmaf(sum.x, of_rows[adds_at * (ROUND + 1) + block] * of_token, low_total);
            high_total = fmaf(sum.y, of_rows[(adds_at + HALF_TILE) * (ROUND + 1) + block] * of_token, high_total);
        }
    }
    if (token < tokens.count) tile.finish(product, extras, low_total, high_total);
}

/* Each warp takes a tile through all of its blocks, for several times FEW tokens. */
template <class Op>
DEVICE void multiply_many(Product product) {
    using Matrix = Integers<Op>;
    constexpr int SETS = Op::tokens / FEW;
    int groups = gridDim.x / divide_up(Tile<Op>::COUNT, Op::warps), place = threadIdx.x % WARP / 4;
    int pair = threadIdx.x % 4 * 2;
    Tile<Op> tile = {(int)(blockIdx.x / groups * Op::warps + threadIdx.x / WARP)};
    Tokens<Op> tokens(product, blockIdx.x % groups);
    if (!wait_if(tokens.count > 0) || tile.index >= Tile<Op>::COUNT) return;

    Offset low_row = tile.row(place), high_row = tile.row(place + HALF_TILE);
    auto x_at = [&](int token) { return product.x + tokens.x_row(token) * ROUNDED_BYTES<Op>; };
    float totals[SETS][4] = {};
    UNROLL_BY(4) for (int block = 0; block < Matrix::BLOCKS; block++) {
        auto low = Matrix::weights(product, low_row, block), high = Matrix::weights(product, high_row, block);
        float of_low = widened(Matrix::scale(product, low_row, block));
        float of_high = widened(Matrix::scale(product, high_row, block));
        UNROLL for (int set = 0; set < SETS; set++) {
            auto factors = Matrix::template quarter<typename Matrix::Factors>(x_at(set * FEW + place), block);
            Pack<float, 4> found = Matrix::sums(low, high, factors, block);
            UNROLL for (int odd = 0; odd < 2; odd++) {
                float of_token = scale_of_block<Op>(x_at(set * FEW + pair + odd), block);
                totals[set][odd] = fmaf(found.items[odd], of_low * of_token, totals[set][odd]);
                totals[set][2 + odd] = fmaf(found.items[2 + odd], of_high * of_token, totals[set][2 + odd]);
            }
        }
    }
    UNROLL for (int each = 0; each < 2 * SETS; each++) {
        int set = each / 2, odd = each % 2, token = set * FEW + pair + odd;
        auto extras = tile.extras(product, place, tokens.out_row(token));
        if (token < tokens.count) tile.finish(product, extras, totals[set][odd], totals[set][2 + odd]);
    }
}
