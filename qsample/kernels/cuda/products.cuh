/* What the matrix kernels share: which rows a tile has, which tokens it takes, and what becomes of its results.
 *
 * A matrix lies in memory as it does in the bundle, row by row. The experts of a mixture follow one another. */
#pragma once

#include "adapters.cuh"
#include "functions.cuh"

constexpr int TILE = 16, HALF_TILE = 8; /* rows of a matrix */
constexpr int FEW = 8;                  /* the tokens that a tensor core takes at once */

struct Share { /* some choices of one expert */
    int expert, count, choices[FEW];
};

struct Product {
    const int *rows; /* of the step: its tokens, or its picks. Each has `Op::parts` rows of x */
    const Share *shares;
    const char *weight, *scales, *zeros;
    const float *bias, *norm;
    const char *x;
    const float *added; /* to the result */
    const Lora *loras;
    const float *shrunk; /* with a row of `Op::shrunk_width` for each of x */
    float *out;
};

/* With a gate, a tile's first half is rows of the gate's projection, and its second those that they multiply. */
template <class Op>
struct Tile {
    static constexpr bool IS_GATED = Op::gate != Gate::none;
    static constexpr int WIDTH = IS_GATED ? Op::rows / 2 : Op::rows, COUNT = divide_up(Op::rows, TILE);
    int index;

    /* The last tile repeats a row in the places that it cannot fill. */
    DEVICE int row(int place) const {
        if (!IS_GATED) return min(index * TILE + place, WIDTH - 1);
        return min(index * HALF_TILE + place % HALF_TILE, WIDTH - 1) + place / HALF_TILE * WIDTH;
    }

    /* What goes onto a pair of results: that of a place in the first half, and that of the one half a tile on. */
    struct Extras {
        Offset first; /* of the row in the result */
        int out_row, column;
        float biases[2], added[2];
    };

    /* They can be read well before they are needed. */
    DEVICE Extras extras(const Product &product, int place, int out_row) const {
        Extras found = {(Offset)out_row * WIDTH, out_row, index * (IS_GATED ? HALF_TILE : TILE) + place, {}, {}};
        UNROLL for (int half = 0; half < 2; half++) {
            if (product.bias) found.biases[half] = product.bias[row(place + half * HALF_TILE)];
            if (product.added) found.added[half] = product.added[found.first + row(place + half * HALF_TILE) % WIDTH];
        }
        return found;
    }

    DEVICE void finish(const Product &product, const Extras &with, float low, float high) const {
        auto write = [&](int half, float value) {
            int column = with.column + half * HALF_TILE;
            if (column < WIDTH) product.out[with.first + column] = product.added ? with.added[half] + value : value;
        };
        if (product.loras) {
            const float *shrunk = product.shrunk + (Offset)with.out_row * Op::shrunk_width;
            auto adapted = [&](float result, int half) {
                int column = min(with.column + (IS_GATED ? 0 : half * HALF_TILE), WIDTH - 1);
                int place = IS_GATED ? column + (column / GROUP + half) * GROUP : column;
                return expanded(result, product.loras, shrunk, place);
            };
            low = adapted(low, 0), high = adapted(high, 1);
        }
        if (product.bias) low += with.biases[0], high += with.biases[1];
        if (IS_GATED) write(0, activated(Op::gate, low) * high);
        else write(0, low), write(1, high);
    }
};

/* A block's rows of x: `Op::tokens` in a row, or a share. Blocks that are neighbours take the same weights. */
template <class Op>
struct Tokens {
    const Share *share;
    int first, count;
    Offset first_weight_row;

    /* With experts, this reads what a kernel wrote. */
    DEVICE Tokens(const Product &product, int group) : share(nullptr), first(group * Op::tokens), first_weight_row(0) {
        if (Op::has_experts) {
            share = product.shares + group, count = share->count;
            if (count) first_weight_row = (Offset)share->expert * Op::rows;
        } else {
            count = min(*product.rows * Op::parts - first, Op::tokens);
        }
    }

    /* Past the last token, these give the last. */
    DEVICE int out_row(int token) const {
        token = min(token, count - 1);
        return Op::has_experts ? share->choices[token] : first + token;
    }

    DEVICE Offset x_row(int token) const { return out_row(token) / Op::choices_a_row; }
};
