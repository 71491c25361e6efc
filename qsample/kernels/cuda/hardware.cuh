/* All that the kernels ask of the GPU beyond CUDA C++'s built-in functions. The tests' emulator replaces this file. */
#pragma once

#define DEVICE __device__ __forceinline__
#define SHARED(type, name, count) __shared__ __align__(16) type name[count]
#define KERNEL(name, threads, count) \
    extern "C" __global__ void __launch_bounds__(threads, 1) name(const Pack<Word, count> arguments)

/* Every kernel begins with this. It says nothing of memory. */
DEVICE void let_the_next_begin() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* A thread calls this before it writes, or reads what a kernel wrote. Until then the kernel may overlap those ahead of
 * it, so it reads only what the host has uploaded. */
DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* To the second-level cache, which every block shares. So it may come before the wait. */
DEVICE void prefetch(const void *global) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

/* sums [16 rows, 8 tokens] += weights [16, 32] times activations [32, 8], in signed bytes. The whole warp calls it.
 *
 * Lane 4 g + q brings eight columns of the rows g and g + 8, and the same eight of the token g. It holds the sums of
 * the row g for the tokens 2 q and 2 q + 1, and then those of the row g + 8. */
DEVICE void multiply_bytes(int (&sums)[4], uint2 low_row, uint2 high_row, uint2 token) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
                 : "r"(low_row.x), "r"(high_row.x), "r"(low_row.y), "r"(high_row.y), "r"(token.x), "r"(token.y));
}

DEVICE float float_of_float16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

/* The nearest, or on a tie the even one. */
DEVICE unsigned short float16_of_float(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
