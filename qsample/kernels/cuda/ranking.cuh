/* Find the largest values with a whole block of threads. Every thread calls each function, and gets the same result. */
#pragma once

#include "basics.cuh"

/* A value and its id in one integer, as in sampler/top.c. It sorts the largest value first, and then the lowest id.
 * NaN is the largest of all. */
using Ranked = unsigned long long;
constexpr Ranked LAST = ~0ull;
constexpr unsigned SIGN = 0x80000000u, WHOLE_WARP = 0xffffffffu;

DEVICE unsigned order_of(float value) {
    unsigned bits = __float_as_uint(value + 0); /* the two zeros are one */
    return value != value ? ~0u : bits & SIGN ? ~bits : bits | SIGN;
}

DEVICE float value_in_order(unsigned order) { return __uint_as_float(order & SIGN ? order & ~SIGN : ~order); }
DEVICE Ranked ranked(float value, int id) { return (Ranked)~order_of(value) << 32 | (unsigned)id; }
DEVICE float value_of(Ranked each) { return value_in_order(~(unsigned)(each >> 32)); }
DEVICE int id_of(Ranked each) { return (int)(unsigned)each; }
DEVICE Ranked earlier(Ranked a, Ranked b) { return a < b ? a : b; }

DEVICE Ranked first_of_block(Ranked own) {
    SHARED(Ranked, of_warps, WARP);
    unsigned high = __reduce_min_sync(WHOLE_WARP, (unsigned)(own >> 32));
    unsigned low = __reduce_min_sync(WHOLE_WARP, own >> 32 == high ? (unsigned)own : ~0u);
    __syncthreads();
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = (Ranked)high << 32 | low;
    __syncthreads();
    Ranked first = LAST;
    for (unsigned warp = 0; warp < blockDim.x / WARP; warp++) first = earlier(first, of_warps[warp]);
    return first;
}

/* Of 256 counts, the one that holds the `wanted`th item. Writes its index, and the items before it and in it. */
DEVICE void find_bin(const int *counts, int wanted, int *found) {
    constexpr int EACH = 256 / WARP;
    int lane = threadIdx.x, own = 0;
    UNROLL for (int each = 0; each < EACH; each++) own += counts[lane * EACH + each];
    int through = own;
    UNROLL for (int apart = 1; apart < WARP; apart *= 2) {
        int before = __shfl_up_sync(WHOLE_WARP, through, apart);
        if (lane >= apart) through += before;
    }
    for (int bin = lane * EACH, before = through - own; before < wanted && bin < (lane + 1) * EACH; bin++) {
        if (before + counts[bin] >= wanted) found[0] = bin, found[1] = before, found[2] = counts[bin];
        before += counts[bin];
    }
}

/* A bound that the first `k` of `count` items do not pass, and the others do. It is found a byte at a time. */
template <class Items>
DEVICE Ranked bound_of_first(int k, int count, Items item_at, int *counts /* shared, [256 + 3] */) {
    Ranked known = 0;
    for (int shift = 56; k < count; shift -= 8) {
        for (int bin = threadIdx.x; bin < 256; bin += blockDim.x) counts[bin] = 0;
        __syncthreads();
        UNROLL_BY(4) for (int at = threadIdx.x; at < count; at += blockDim.x) {
            Ranked rest = (item_at(at) ^ known) >> shift;
            if (rest < 256) atomicAdd(counts + rest, 1);
        }
        __syncthreads();
        if (threadIdx.x < WARP) find_bin(counts, k, counts + 256);
        __syncthreads();
        known |= (Ranked)counts[256] << shift;
        k -= counts[257];
        if (k == counts[258] || !shift) return known | ((1ull << shift) - 1);
    }
    return LAST;
}

DEVICE int *ranking_space() {
    SHARED(int, counts, 256 + 4);
    return counts;
}

/* Put the first K of `count` different items in `sorted`, which is shared. There are at least K. */
template <int K, class Items>
DEVICE void sort_first(int count, Items item_at, Ranked *sorted) {
    SHARED(Ranked, unsorted, K);
    int *space = ranking_space(), *taken = space + 259;
    if (threadIdx.x == 0) *taken = 0;
    __syncthreads();
    Ranked bound = bound_of_first(K, count, item_at, space);
    UNROLL_BY(4) for (int at = threadIdx.x; at < count; at += blockDim.x) {
        Ranked item = item_at(at);
        if (item <= bound) unsorted[atomicAdd(taken, 1)] = item;
    }
    __syncthreads();
    for (int at = threadIdx.x; at < K; at += blockDim.x) {
        int place = 0;
        UNROLL_BY(8) for (int other = 0; other < K; other++) place += unsorted[other] < unsorted[at];
        sorted[place] = unsorted[at];
    }
    __syncthreads();
}
