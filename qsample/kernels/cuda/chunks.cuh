/* A row of logits is shared out in chunks of `Op::chunk` ids. The whole block calls each function. */
#pragma once

#include "sampling.cuh"

template <class Op>
struct Chunk {
    int number;

    DEVICE bool holds(int id, int end) const { return id >= 0 && id < end && id / Op::chunk == number; }

    /* Calls `use(id, load(id))` for this thread's ids before `end`. */
    template <class Load, class Use>
    DEVICE void each(int end, Load load, Use use) const {
        int first = number * Op::chunk;
        in_batches<least(Op::chunk / SAMPLER_THREADS, 8)>(first + threadIdx.x, min(end, first + Op::chunk),
                                                          SAMPLER_THREADS, load, use);
    }

    DEVICE void zero(unsigned *words, int end) const {
        each(end, [](int) { return 0.f; }, [&](int id, float) { words[id] = 0; });
        __syncthreads();
    }
};
