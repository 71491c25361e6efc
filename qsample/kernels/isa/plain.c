/* The reference: a vector of one lane. It says what each of the other files' functions must do to every lane. */
#include <math.h>

#include "half.h"
#include "isa.h"

#define TARGET
#define INLINE static inline __attribute__((always_inline))
enum {
    LANES = 1,
    MAX_ROWS = 4, /* of activations, in one pass over the weights */
    INT8_ROWS = 4,
    WIDE = 4, /* vectors of results that stay in registers for each of those rows */
};

typedef float Floats;
typedef uint32_t Words;
typedef int32_t Sums;

/* a * b + c, rounded once. */
#if defined(__MINGW32__) && defined(__x86_64__)
/* MinGW's fmaf rounds several times. The product is exact as a double, and a sum that was not exact gets an odd last
 * bit, so that it cannot pass for a tie when it is rounded again. */
INLINE Floats fused(Floats a, Floats b, Floats c) {
    double product = (double)a * b;
    union {
        double value;
        uint64_t bits;
    } sum = {product + c};
    double of_c = sum.value - product, lost = (product - (sum.value - of_c)) + (c - of_c);
    if ((lost < 0 || lost > 0) && !(sum.bits & 1)) sum.bits += (lost < 0) == (sum.value < 0) ? 1 : -1;
    return (float)sum.value;
}
#else
INLINE Floats fused(Floats a, Floats b, Floats c) { return fmaf(a, b, c); }
#endif
/* b if either is NaN. */
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
INLINE Floats keep_if_above(Floats value, Floats a, Floats b) { return a > b ? value : 0; }
/* A bit for each lane. */
INLINE unsigned lanes_at_least(Floats a, Floats b) { return a >= b; }
INLINE unsigned lanes_of_numbers(Floats a, Floats b) { return !isunordered(a, b); }
/* Add the upper half of the lanes to the lower half, until one is left. */
INLINE float sum_of_lanes(Floats x) { return x; }
INLINE float largest_lane(Floats x) { return x; }

/* Every second lane of a and then of b, from the first lane on or from the second. One lane never needs them. */
INLINE Floats even_lanes(Floats a, UNUSED Floats b) { return a; }
INLINE Floats odd_lanes(UNUSED Floats a, Floats b) { return b; }

INLINE Floats load_float16(const char *from) { return float_of_float16(*(const uint16_t *)from); }
INLINE Floats load_bfloat16(const char *from) { return float_of_bfloat16(*(const uint16_t *)from); }
INLINE Sums load_signed(const char *from) { return (int8_t)*from; }
/* To the nearest, or on a tie to the even one. No lane is too large. */
INLINE void store_float16(uint16_t *to, Floats x) { *to = float16_of_float(x); }
INLINE void store_bytes(char *to, Floats whole_numbers) { *(int8_t *)to = (int8_t)whole_numbers; }

INLINE Sums sums_from(int32_t start) { return start; }
INLINE Floats floats_of(Sums sums) { return (float)sums; }

/* Add the products of a lane's four weights, as they are stored, with four signed activations. */
INLINE Sums dot(Sums sums, Words weights, const char *x) {
    uint8_t bytes[4];
    memcpy(bytes, &weights, sizeof bytes);
    for (int i = 0; i < 4; i++) sums += bytes[i] * (int8_t)x[i];
    return sums;
}

/* The same for two such sets of weights, all below 16, and eight activations. The calls add to what `begin_small`
 * gives, perhaps in a form of their own, for up to SMALL_SPAN columns. `end_small` then
 * gives the sums with all of that added. */
enum { SMALL_SPAN = GROUP };
INLINE Sums begin_small(Sums sums) { return sums; }
INLINE Sums end_small(UNUSED Sums sums, Sums small) { return small; }

INLINE Sums dot_small(Sums sums, Words first, Words second, const char *x) {
    return dot(dot(sums, first, x), second, x + 4);
}

#include "loops.h"

const Isa PLAIN = {.name = "plain", .signed_weights = false, LOOPS};
