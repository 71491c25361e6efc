/* Arm's NEON with dot products. plain.c says what each function does. */
#include "isa.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#include <string.h>

#if defined(__clang__)
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#define INLINE static inline __attribute__((always_inline)) TARGET
enum { LANES = 4, MAX_ROWS = 4, INT8_ROWS = 4, WIDE = 4 };

typedef float32x4_t Floats;
typedef uint32x4_t Words;
typedef int32x4_t Sums;

INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
/* Not vmaxq_f32 and vminq_f32, which treat NaN and the zeros otherwise than x86 does. */
INLINE Floats larger(Floats a, Floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
INLINE Floats smaller(Floats a, Floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
INLINE Floats keep_if_above(Floats value, Floats a, Floats b) { return (Floats)((Words)value & vcgtq_f32(a, b)); }
INLINE unsigned lanes_at_least(Floats a, Floats b) { return vaddvq_u32(vcgeq_f32(a, b) & (Words){1, 2, 4, 8}); }
INLINE unsigned lanes_of_numbers(Floats a, Floats b) { return lanes_at_least(vmaxq_f32(a, b), vmaxq_f32(a, b)); }
INLINE float sum_of_lanes(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }
INLINE float largest_lane(Floats x) { return vmaxvq_f32(x); }
INLINE Floats even_lanes(Floats a, Floats b) { return vuzp1q_f32(a, b); }
INLINE Floats odd_lanes(Floats a, Floats b) { return vuzp2q_f32(a, b); }

INLINE Floats load_float16(const char *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t *)from)));
}

INLINE Floats load_bfloat16(const char *from) { return (Floats)vshll_n_u16(vld1_u16((const uint16_t *)from), 16); }

INLINE Sums load_signed(const char *from) {
    int32_t four;
    memcpy(&four, from, sizeof four);
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four)))));
}

INLINE void store_float16(uint16_t *to, Floats x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }

INLINE void store_bytes(char *to, Floats whole_numbers) {
    int16x4_t halves = vmovn_s32(vcvtq_s32_f32(whole_numbers));
    int8x8_t bytes = vmovn_s16(vcombine_s16(halves, halves));
    memcpy(to, &bytes, LANES);
}

INLINE Sums sums_from(int32_t start) { return vdupq_n_s32(start); }
INLINE Floats floats_of(Sums sums) { return vcvtq_f32_s32(sums); }

INLINE Sums dot(Sums sums, Words weights, const char *x) {
    int32_t four;
    memcpy(&four, x, sizeof four);
    return vdotq_s32(sums, (int8x16_t)weights, (int8x16_t)vdupq_n_s32(four));
}

enum { SMALL_SPAN = GROUP };
INLINE Sums begin_small(Sums sums) { return sums; }
INLINE Sums end_small(UNUSED Sums sums, Sums small) { return small; }

INLINE Sums dot_small(Sums sums, Words first, Words second, const char *x) {
    int8x8_t eight = vld1_s8((const int8_t *)x);
    return vdotq_lane_s32(vdotq_lane_s32(sums, (int8x16_t)first, eight, 0), (int8x16_t)second, eight, 1);
}

#include "loops.h"

const Isa NEON = {.name = "neon", .signed_weights = true, LOOPS};
#endif
