/* The two halves of an adapter's update, as in isa/loops_adapters.h. backends/native_cuda/adapters.py lays them out. */
#pragma once

#include "step.cuh"

/* A matrix has one for each adapter, and then their tensors. Each `_at` counts 16 bytes from this one. */
struct alignas(16) Lora {
    int rank;    /* 0 if the adapter leaves the matrix alone */
    int storage; /* 0 for float32, 1 for float16 and 2 for bfloat16 */
    int a_at, b_at, scales_at, bands_at;

    template <class Item>
    DEVICE const Item *tensor(int at) const {
        return (const Item *)((const char *)this + (Offset)at * 16);
    }

    /* Calls `use` with a or b, in its own type. */
    template <class Use>
    DEVICE float with_floats(int at, Use use) const {
        if (storage == 0) return use(tensor<float>(at));
        return storage == 1 ? use(tensor<Float16>(at)) : use(tensor<Bfloat16>(at));
    }
};

struct LoraBand {
    int first, count, at;
};

struct Shrinking {
    const Step *step;
    const int *by_slot;
    const Lora *loras;
    const float *x;
    float *out; /* the row's adapter, or -1, and then its shrunk values */
};

/* A block takes one row, and each group of its lanes a row of A. For a table, x is an id, which picks a column of A. */
template <class Op>
DEVICE void shrink(Shrinking of) {
    constexpr int PADDED = divide_up(Op::columns, GROUP) * GROUP;
    int adapter = of.by_slot[(Op::of_picks ? of.step->run_of_pick(blockIdx.x) : of.step->run_of_row(blockIdx.x)).slot];
    int rank = (blockIdx.y * blockDim.x + threadIdx.x) / GROUP, lane = threadIdx.x % GROUP;
    if (rank == 0 && lane == 0) *of.out = (float)adapter;
    if (adapter < 0 || rank >= of.loras[adapter].rank) return;

    const Lora &lora = of.loras[adapter];
    float sum = lora.with_floats(lora.a_at, [&](auto *a) {
        a += (Offset)rank * PADDED;
        if (Op::is_table) return widened(a[max(0, index_below(*of.x, Op::columns))]);
        float total = 0;
        UNROLL_BY(8) for (int at = lane; at < PADDED; at += GROUP) {
            total = fmaf(widened(a[at]), at < Op::columns ? of.x[at] : 0, total);
        }
        return sum_of_group(total);
    });
    if (lane == 0) of.out[1 + rank] = sum * lora.tensor<float>(lora.scales_at)[rank];
}

/* `result` with what a row's adapter adds to it. `place` is where the result is in the CPU's panels. */
DEVICE float expanded(float result, const Lora *loras, const float *shrunk, int place) {
    int adapter = (int)*shrunk;
    if (adapter < 0 || !loras[adapter].rank) return result;
    const Lora &lora = loras[adapter];
    LoraBand band = lora.tensor<LoraBand>(lora.bands_at)[place / GROUP];
    if (!band.count) return result;
    return result + lora.with_floats(lora.b_at, [&](auto *b) {
        b += (Offset)band.at * GROUP + place % GROUP;
        float total = 0;
        UNROLL_BY(4) for (int at = 0; at < band.count; at++) {
            total = fmaf(widened(b[at * GROUP]), shrunk[1 + band.first + at], total);
        }
        return total;
    });
}
