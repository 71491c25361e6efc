/* What AVX2 and AVX-512 share. */
#pragma once

#include <immintrin.h>
#include <string.h>

INLINE float sum_of_8(__m256 x) {
    __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE float largest_of_8(__m256 x) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return two[0] > two[1] ? two[0] : two[1];
}

INLINE int32_t four_bytes(const char *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return word;
}
