/* AVX-512 without VNNI, which multiplies bytes as AVX2 does. */
#include "isa.h"

#if defined(__x86_64__)
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,fma,f16c,popcnt")))
#include "avx512.h"

#define VECTOR(name) _mm512_##name
typedef __m512i Integers;

INLINE Integers with_signs(Integers x, Integers signs) {
    return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(signs), _mm512_setzero_si512(), x);
}

#include "without_vnni.h"

#include "loops.h"

const Isa AVX512BW = {.name = "avx512bw", .signed_weights = true, LOOPS};
#endif
