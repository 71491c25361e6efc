/* AVX-512 with VNNI. */
#include "isa.h"

#if defined(__x86_64__)
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vnni,fma,f16c,popcnt")))
#include "avx512.h"

INLINE Sums dot(Sums sums, Words weights, const char *x) {
    return (Sums)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, _mm512_set1_epi32(four_bytes(x)));
}

enum { SMALL_SPAN = GROUP };
INLINE Sums begin_small(Sums sums) { return sums; }
INLINE Sums end_small(UNUSED Sums sums, Sums small) { return small; }

INLINE Sums dot_small(Sums sums, Words first, Words second, const char *x) {
    return dot(dot(sums, first, x), second, x + 4);
}

#include "loops.h"

const Isa AVX512 = {.name = "avx512", .signed_weights = false, LOOPS};
#endif
