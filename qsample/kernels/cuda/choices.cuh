/* What a router does with a row, as in chain/choices.c, and the bookkeeping of chain/experts.c. */
#pragma once

#include "products.cuh"
#include "ranking.cuh"
#include "rows.cuh"

/* A group of lanes takes each part. */
template <class Op>
DEVICE void softmax(Row of) {
    for (int part = threadIdx.x / GROUP; part < Op::parts; part += blockDim.x / GROUP) {
        const float *x = of.x + part * Op::width;
        float *out = of.out + part * Op::width;
        unsigned top = 0;
        for (int at = threadIdx.x % GROUP; at < Op::width; at += GROUP) top = max(top, order_of(x[at]));
        float peak = value_in_order(largest_of_lanes<GROUP>(top));
        for (int at = threadIdx.x % GROUP; at < Op::width; at += GROUP) out[at] = weight_below(peak, x[at]);
        __syncwarp(lanes_around<GROUP>());
        double total = 0;
        UNROLL_BY(8) for (int at = 0; at < Op::width; at++) total += out[at];
        __syncwarp(lanes_around<GROUP>());
        for (int at = threadIdx.x % GROUP; at < Op::width; at += GROUP) out[at] /= (float)total;
    }
}

/* In a narrow row each column counts those ahead of it. */
template <class Op>
DEVICE void top(Row of) {
    auto keep = [&](int part, int place, int column) {
        float *out = of.out + part * 2 * Op::kept + place;
        out[0] = of.x[part * Op::width + column], out[Op::kept] = (float)column;
    };
    if constexpr (Op::width <= 256) {
        for (int at = threadIdx.x; at < Op::parts * Op::width; at += blockDim.x) {
            int part = at / Op::width, column = at % Op::width, place = 0;
            UNROLL_BY(4) for (int other = 0; other < Op::width; other++) {
                place += ranked(of.x[part * Op::width + other], other) < ranked(of.x[at], column);
            }
            if (place < Op::kept) keep(part, place, column);
        }
    } else {
        SHARED(Ranked, sorted, Op::kept);
        for (int part = 0; part < Op::parts; part++) {
            sort_first<Op::kept>(Op::width, [&](int at) { return ranked(of.x[part * Op::width + at], at); }, sorted);
            for (int at = threadIdx.x; at < Op::kept; at += blockDim.x) keep(part, at, id_of(sorted[at]));
        }
    }
}

struct Indexed {
    const float *x, *indices, *updates;
    float *out;
};

/* Each part has `count` indices, and `x_width` columns of x. */
template <class Op>
DEVICE void take(Indexed of) {
    EACH_COLUMN(at, Op::parts * Op::count * Op::width) {
        int index = index_below(of.indices[at / Op::width], Op::x_width / Op::width);
        const float *x = of.x + at / (Op::count * Op::width) * Op::x_width;
        of.out[at] = index < 0 ? NOT_A_NUMBER : x[index * Op::width + at % Op::width];
    }
}

/* Of two updates to one column, the later one holds. */
template <class Op>
DEVICE void put(Indexed of) {
    UNROLL_BY(8) for (int at = threadIdx.x; at < Op::parts * Op::x_width; at += blockDim.x) of.out[at] = of.x[at];
    __syncthreads();
    for (int at = threadIdx.x; at < Op::parts * Op::count; at += blockDim.x) {
        int part = at / Op::count, index = index_below(of.indices[at], Op::x_width);
        for (int later = at + 1; later < (part + 1) * Op::count; later++) {
            if (index_below(of.indices[later], Op::x_width) == index) index = -1;
        }
        if (index >= 0) of.out[part * Op::x_width + index] = of.updates[at];
    }
}

struct Choices {
    const int *rows;
    const float *choices;
    Share *shares;
    int room; /* for shares */
};

/* Gather the choices of each expert into shares, in any order, and leave the other shares empty. It is one block. */
template <class Op>
DEVICE void share_out(Choices of) {
    SHARED(int, counts, Op::experts);
    SHARED(int, next, Op::experts); /* counts through the shares' places */
    SHARED(int, used, 1);
    int choices = *of.rows * Op::each;
    wait_for_inputs();
    auto expert_at = [&](int choice) { return max(0, index_below(of.choices[choice], Op::experts)); };
    for (int expert = threadIdx.x; expert < Op::experts; expert += blockDim.x) counts[expert] = 0;
    for (int share = threadIdx.x; share < of.room; share += blockDim.x) of.shares[share].count = 0;
    if (threadIdx.x == 0) *used = 0;
    __syncthreads();
    for (int choice = threadIdx.x; choice < choices; choice += blockDim.x) atomicAdd(counts + expert_at(choice), 1);
    __syncthreads();
    for (int expert = threadIdx.x; expert < Op::experts; expert += blockDim.x) {
        int share = atomicAdd(used, divide_up(counts[expert], FEW));
        next[expert] = share * FEW;
        for (int left = counts[expert]; left > 0; left -= FEW, share++) {
            of.shares[share].expert = expert, of.shares[share].count = min(left, FEW);
        }
    }
    __syncthreads();
    for (int choice = threadIdx.x; choice < choices; choice += blockDim.x) {
        int place = atomicAdd(next + expert_at(choice), 1);
        of.shares[place / FEW].choices[place % FEW] = choice;
    }
}

/* The weighted sum of a token's products. `other` is the weights. */
template <class Op>
DEVICE void collect(Pair of) {
    EACH_COLUMN(at, Op::width) {
        float total = 0;
        for (int choice = 0; choice < Op::each; choice++) total += of.x[choice * Op::width + at] * of.other[choice];
        of.out[at] = total;
    }
}
