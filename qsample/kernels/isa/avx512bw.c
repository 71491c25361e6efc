/* AVX-512 without VNNI, which multiplies bytes as avx2.c does. */
#include "isa.h"

#if defined(__x86_64__)
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,fma,f16c,popcnt")))
#include "avx512.h"

INLINE Sums add_pairs(Sums sums, __m512i pairs) { return sums + (Sums)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)); }

INLINE Sums dot(Sums sums, Words weights, const char *x) {
    __m512i own = _mm512_set1_epi32(four_bytes(x));
    __m512i signed_x = _mm512_mask_sub_epi8(own, _mm512_movepi8_mask((__m512i)weights), _mm512_setzero_si512(), own);
    return add_pairs(sums, _mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)weights), signed_x));
}

INLINE Sums dot_small(Sums sums, Words first, Words second, const char *x) {
    __m512i of_first = _mm512_maddubs_epi16((__m512i)first, _mm512_set1_epi32(four_bytes(x)));
    __m512i of_second = _mm512_maddubs_epi16((__m512i)second, _mm512_set1_epi32(four_bytes(x + 4)));
    return add_pairs(sums, _mm512_add_epi16(of_first, of_second));
}

#include "loops.h"

const Isa AVX512BW = {.name = "avx512bw", .signed_weights = true, LOOPS};
#endif
