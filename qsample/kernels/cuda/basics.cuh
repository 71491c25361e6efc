/* The types that every kernel uses, and sums across the lanes of a warp. */
#pragma once

#include "hardware.cuh"

#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)
#define INFINITE __uint_as_float(0x7f800000u)
#define NOT_A_NUMBER __uint_as_float(0x7fc00000u)

using Offset = long long;
constexpr int WARP = 32, GROUP = 16, LINE = 128 /* bytes */;

DEVICE constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }
DEVICE constexpr int least(int a, int b) { return a < b ? a : b; }
DEVICE constexpr int most(int a, int b) { return a > b ? a : b; }

/* Values that are loaded or stored together. */
template <class Item, int COUNT>
struct alignas(least(16, alignof(Item) * (COUNT & -COUNT))) Pack {
    Item items[COUNT];
};

/* One of a kernel's arguments: a number, or an address in global memory. */
struct Word {
    unsigned long long bits;
    template <class Item>
    DEVICE operator Item *() const {
        return (Item *)__cvta_global_to_generic(bits);
    }
    DEVICE operator int() const { return (int)bits; }
    DEVICE Word row(int row, Offset row_bytes) const { return {bits + row * row_bytes}; }
};

struct Float16 {
    unsigned short bits;
};
struct Bfloat16 {
    unsigned short bits;
};
using Int8 = signed char;

DEVICE float widened(float value) { return value; }
DEVICE float widened(Float16 value) { return float_of_float16(value.bits); }
DEVICE float widened(Bfloat16 value) { return __uint_as_float((unsigned)value.bits << 16); }
DEVICE float widened(Int8 value) { return value; }

/* The mask of the aligned LANES lanes that this thread is among. All of them must call the functions below together. */
template <int LANES>
DEVICE unsigned lanes_around() {
    return 0xffffffffu >> (WARP - LANES) << (threadIdx.x % WARP / LANES * LANES);
}

/* By halves, as the CPU's `sum_of_group`. */
DEVICE float sum_of_group(float value) {
    UNROLL for (int half = GROUP / 2; half; half /= 2) value += __shfl_xor_sync(lanes_around<GROUP>(), value, half);
    return value;
}

template <int LANES>
DEVICE unsigned largest_of_lanes(unsigned value) {
    UNROLL for (int half = LANES / 2; half; half /= 2) {
        value = max(value, __shfl_xor_sync(lanes_around<LANES>(), value, half));
    }
    return value;
}

/* NaN does not count. */
DEVICE float largest_of_group(float value) {
    UNROLL for (int half = GROUP / 2; half; half /= 2) {
        value = fmaxf(value, __shfl_xor_sync(lanes_around<GROUP>(), value, half));
    }
    return value;
}

/* Returns `has_work`, and if so waits for the inputs. An idle block leaves at once, to make room for others. But the
 * first block always waits: a kernel that ended without waiting would let the next one overtake the one before. */
DEVICE bool wait_if(bool has_work) {
    if (has_work || (blockIdx.x == 0 && blockIdx.y == 0)) wait_for_inputs();
    return has_work;
}

/* Calls `use(at, load(at))` from `first` to `end`. The loads go AT_ONCE at a time, so that they wait for memory
 * together. That holds only if `load` does not branch. */
template <int AT_ONCE, class Load, class Use>
DEVICE void in_batches(int first, int end, int step, Load load, Use use) {
    UNROLL_BY(1) for (; first < end; first += AT_ONCE * step) {
        decltype(load(0)) loaded[AT_ONCE];
        UNROLL for (int each = 0; each < AT_ONCE; each++) loaded[each] = load(min(first + each * step, end - 1));
        UNROLL for (int each = 0; each < AT_ONCE; each++) {
            if (first + each * step < end) use(first + each * step, loaded[each]);
        }
    }
}

/* An operand holds an index as a float. Returns -1 unless it is below `count`. */
DEVICE int index_below(float index, int count) { return index >= 0 && index < (double)count ? (int)index : -1; }
