/* AVX2 with FMA. plain.c says what each function does. */
#include "isa.h"

#if defined(__x86_64__)
#define TARGET __attribute__((target("avx2,fma,f16c,popcnt")))
#define INLINE static inline __attribute__((always_inline)) TARGET
#include "x86.h"
enum { LANES = 8, MAX_ROWS = 4, INT8_ROWS = 4, WIDE = 2 };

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

INLINE Floats in_order(Floats quarters) { return (Floats)_mm256_permute4x64_pd((__m256d)quarters, 0xd8); }
INLINE Floats even_lanes(Floats a, Floats b) { return in_order(_mm256_shuffle_ps(a, b, 0x88)); }
INLINE Floats odd_lanes(Floats a, Floats b) { return in_order(_mm256_shuffle_ps(a, b, 0xdd)); }

INLINE Floats load_float16(const char *from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from)); }

INLINE Floats load_bfloat16(const char *from) {
    return (Floats)((Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from)) << 16);
}

INLINE Sums load_signed(const char *from) { return (Sums)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from)); }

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

#define VECTOR(name) _mm256_##name
typedef __m256i Integers;

INLINE Integers with_signs(Integers x, Integers signs) { return _mm256_sign_epi8(x, signs); }

#include "without_vnni.h"

#include "loops.h"

const Isa AVX2 = {.name = "avx2", .signed_weights = true, LOOPS};
#endif
