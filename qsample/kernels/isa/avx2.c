/* AVX2 with FMA. plain.c says what each function does. */
#include "isa.h"

#if defined(__x86_64__)
#define TARGET __attribute__((target("avx2,fma,f16c,popcnt")))
#define INLINE static inline __attribute__((always_inline)) TARGET
#include "x86.h"
enum { LANES = 8, WIDE = 2 };

typedef float Floats __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(32)));
typedef int32_t Sums __attribute__((vector_size(32)));

INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE unsigned lanes_at_least(Floats a, Floats b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)); }
INLINE unsigned lanes_of_numbers(Floats a, Floats b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_ORD_Q)); }

INLINE Floats keep_if_above(Floats value, Floats a, Floats b) {
    return _mm256_and_ps(value, _mm256_cmp_ps(a, b, _CMP_GT_OQ));
}

INLINE float sum_of_lanes(Floats x) { return sum_of_8(x); }
INLINE float largest_lane(Floats x) { return largest_of_8(x); }

INLINE Floats load_float16(const char *from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from)); }

INLINE Floats load_bfloat16(const char *from) {
    return (Floats)((Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from)) << 16);
}

INLINE Floats load_bytes(const char *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from)));
}

INLINE void store_float16(uint16_t *to, Floats x) {
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void store_bytes(char *to, Floats whole_numbers) {
    __m256i words = _mm256_cvtps_epi32(whole_numbers);
    __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    _mm_storel_epi64((__m128i *)to, _mm_packs_epi16(halves, halves));
}

INLINE Sums sums_from(int32_t start) { return (Sums)_mm256_set1_epi32(start); }
INLINE Floats floats_of(Sums sums) { return _mm256_cvtepi32_ps((__m256i)sums); }

INLINE Sums add_pairs(Sums sums, __m256i pairs) { return sums + (Sums)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

/* The products are summed in pairs in 16 bits, which two of 255 x 127 overflow. So the weights are stored signed, and
 * hand their signs to the activations. */
INLINE Sums dot(Sums sums, Words weights, const char *x) {
    __m256i signed_x = _mm256_sign_epi8(_mm256_set1_epi32(four_bytes(x)), (__m256i)weights);
    return add_pairs(sums, _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights), signed_x));
}

INLINE Sums dot_small(Sums sums, Words first, Words second, const char *x) {
    __m256i of_first = _mm256_maddubs_epi16((__m256i)first, _mm256_set1_epi32(four_bytes(x)));
    __m256i of_second = _mm256_maddubs_epi16((__m256i)second, _mm256_set1_epi32(four_bytes(x + 4)));
    return add_pairs(sums, _mm256_add_epi16(of_first, of_second));
}

#include "loops.h"

const Isa AVX2 = {.name = "avx2", .signed_weights = true, LOOPS};
#endif
