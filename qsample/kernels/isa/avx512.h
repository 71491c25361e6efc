/* AVX-512, but for the products of bytes. plain.c says what each function does. */
#pragma once

#define INLINE static inline __attribute__((always_inline)) TARGET
#include "x86.h"
enum { LANES = 16, MAX_ROWS = 6, INT8_ROWS = 4, WIDE = 4 };

typedef float Floats __attribute__((vector_size(64)));
typedef uint32_t Words __attribute__((vector_size(64)));
typedef int32_t Sums __attribute__((vector_size(64)));

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE unsigned lanes_at_least(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
INLINE unsigned lanes_of_numbers(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_ORD_Q); }

INLINE Floats keep_if_above(Floats value, Floats a, Floats b) {
    return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a, b, _CMP_GT_OQ), value);
}

INLINE float sum_of_lanes(Floats x) { return sum_of_8(_mm512_castps512_ps256(x) + _mm512_extractf32x8_ps(x, 1)); }

INLINE float largest_lane(Floats x) {
    return largest_of_8(_mm256_max_ps(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps(x, 1)));
}

#define EVEN _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30)
INLINE Floats even_lanes(Floats a, Floats b) { return _mm512_permutex2var_ps(a, EVEN, b); }
INLINE Floats odd_lanes(Floats a, Floats b) { return _mm512_permutex2var_ps(a, (__m512i)((Sums)EVEN + 1), b); }

INLINE Floats load_float16(const char *from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from)); }

INLINE Floats load_bfloat16(const char *from) {
    return (Floats)((Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from)) << 16);
}

INLINE Sums load_signed(const char *from) { return (Sums)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from)); }

INLINE void store_float16(uint16_t *to, Floats x) {
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_bytes(char *to, Floats whole_numbers) {
    _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(whole_numbers)));
}

INLINE Sums sums_from(int32_t start) { return (Sums)_mm512_set1_epi32(start); }
INLINE Floats floats_of(Sums sums) { return _mm512_cvtepi32_ps((__m512i)sums); }
