// Takes the place of the kernels' own hardware.cuh, and adds the built-in functions of CUDA C++ that they use.
#pragma once

#include "threads.h"

#define DEVICE inline
#define SHARED(type, name, count) \
    static void *name##_place;    \
    type *name = (type *)shared_memory(&name##_place, sizeof(type) * (count))
#define KERNEL(name, threads, count) extern "C" void name(const Pack<Word, count> &arguments)

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(8) float2 { float x, y; };

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fabsf __builtin_fabsf
#define sqrt __builtin_sqrt
#define sqrtf __builtin_sqrtf
#define floorf __builtin_floorf
#define truncf __builtin_truncf
#define __uint_as_float(bits) __builtin_bit_cast(float, (unsigned)(bits))
#define __float_as_uint(value) __builtin_bit_cast(unsigned, (float)(value))
#define __cvta_global_to_generic(address) (void *)(address)
#define __ldcg(address) (*(address))
#define __syncthreads meet_block
inline void __threadfence() {}
inline void __syncwarp(unsigned mask) { meet_lanes(mask, {}); }

// A thread gives way only where it waits, so these are atomic.
template <class T> T atomicAdd(T *to, T x) { return (*to += x) - x; }
inline void atomicMax(unsigned *to, unsigned x) { *to = max(*to, x); }
inline void atomicOr(unsigned *to, unsigned x) { *to |= x; }

template <class T> T from_lane(unsigned mask, T value, unsigned lane) {
    if (!(mask >> lane & 1)) fault("a shuffle reads a lane outside its mask");
    return __builtin_bit_cast(T, meet_lanes(mask, {{__builtin_bit_cast(unsigned, value)}})[lane].words[0]);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, unsigned bits) {
    return from_lane(mask, value, (threadIdx.x % 32) ^ bits);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned by) {
    return from_lane(mask, value, threadIdx.x % 32 - (threadIdx.x % 32 < by ? 0 : by));
}
__attribute__((no_sanitize("address", "alignment"))) inline unsigned __reduce_min_sync(unsigned mask, unsigned value) {
    const Posted *all = meet_lanes(mask, {{value}});
    for (int lane = 0; lane < 32; lane++) {
        if (mask >> lane & 1 && all[lane].words[0] < value) value = all[lane].words[0];
    }
    return value;
}

inline void let_the_next_begin() {}

inline void multiply_bytes(int (&sums)[4], uint2 low_row, uint2 high_row, uint2 token) {
    tensor_core(sums, {low_row.x, high_row.x, low_row.y, high_row.y}, {token.x, token.y});
}

inline float float_of_float16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short float16_of_float(float value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }
