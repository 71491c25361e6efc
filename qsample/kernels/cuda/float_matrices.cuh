/* Products with float weights, as `pass_of_floats` in isa/loops_linear.h.
 *
 * Each result is one chain over its whole row, which no tensor core keeps to. So all of a block's threads bring a
 * stretch of a tile and of x to shared memory, and one thread for each pair of results goes through it in order. */
#pragma once

#include "products.cuh"

template <class Op>
DEVICE void multiply_floats(Product product) {
    constexpr int THREADS = Op::warps * WARP, STRETCH = Op::depth, PITCH = STRETCH + 4; /* columns */
    constexpr int AT_ONCE = least(Op::columns & -Op::columns, 4), ACROSS = STRETCH / AT_ONCE;
    constexpr int LOADS = divide_up(TILE * ACROSS, THREADS), TAKERS = THREADS / HALF_TILE;
    constexpr int EACH = divide_up(Op::tokens, TAKERS); /* tokens of one thread */
    using Weights = Pack<typename Op::Float, AT_ONCE>;
    using Floats = Pack<float, AT_ONCE>;
    SHARED(float, weights, TILE * PITCH);
    SHARED(float, x, Op::tokens * PITCH);
    int thread = threadIdx.x, groups = gridDim.x / Tile<Op>::COUNT;
    Tile<Op> tile = {(int)blockIdx.x / groups};
    if (Op::has_experts) wait_for_inputs();
    Tokens<Op> tokens(product, blockIdx.x % groups);

    auto column_at = [](int first, int item) { return min(first + item % ACROSS * AT_ONCE, Op::columns - AT_ONCE); };
    Weights fetched[LOADS];
    auto fetch = [&](int first) {
        UNROLL for (int each = 0; each < LOADS; each++) {
            int item = thread + each * THREADS;
            Offset row = tokens.first_weight_row + tile.row(item / ACROSS % TILE);
            fetched[each] = ((const Weights *)product.weight)[(row * Op::columns + column_at(first, item)) / AT_ONCE];
        }
    };
    if (tokens.count > 0) fetch(0);
    if (!wait_if(tokens.count > 0)) return;

    int place = thread % HALF_TILE, token = thread / HALF_TILE;
    float low[EACH] = {}, high[EACH] = {};
    UNROLL_BY(1) for (int first = 0; first < Op::columns; first += STRETCH) {
        if (first) __syncthreads();
        UNROLL_BY(4) for (int item = thread; item < tokens.count * ACROSS; item += THREADS) {
            const float *row = (const float *)product.x + tokens.x_row(item / ACROSS) * Op::columns;
            *(Floats *)(x + item / ACROSS * PITCH + item % ACROSS * AT_ONCE) =
                *(const Floats *)(row + column_at(first, item));
        }
        UNROLL for (int each = 0; each < LOADS; each++) {
            int item = thread + each * THREADS;
            Floats wide;
            UNROLL for (int at = 0; at < AT_ONCE; at++) wide.items[at] = widened(fetched[each].items[at]);
            if (item < TILE * ACROSS) *(Floats *)(weights + item / ACROSS * PITCH + item % ACROSS * AT_ONCE) = wide;
        }
        if (first + STRETCH < Op::columns) fetch(first + STRETCH);
        __syncthreads();
        int columns = token < tokens.count ? min(STRETCH, Op::columns - first) : 0;
        UNROLL_BY(4) for (int column = 0; column < columns; column += AT_ONCE) {
            Floats of_low = *(const Floats *)(weights + place * PITCH + column);
            Floats of_high = *(const Floats *)(weights + (place + HALF_TILE) * PITCH + column);
            UNROLL for (int each = 0; each < EACH; each++) {
                Floats factors = *(const Floats *)(x + min(token + each * TAKERS, tokens.count - 1) * PITCH + column);
                UNROLL for (int at = 0; at < AT_ONCE; at++) {
                    low[each] = fmaf(of_low.items[at], factors.items[at], low[each]);
                    high[each] = fmaf(of_high.items[at], factors.items[at], high[each]);
                }
            }
        }
    }
    UNROLL for (int each = 0; each < EACH; each++) {
        int own = token + each * TAKERS;
        auto extras = tile.extras(product, place, tokens.out_row(own));
        if (own < tokens.count) tile.finish(product, extras, low[each], high[each]);
    }
}
