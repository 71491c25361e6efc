/* 16-bit floats, one at a time. */
#pragma once

#include <stdint.h>
#include <string.h>

static inline float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of_bfloat16(uint16_t bits) { return float_of_bits((uint32_t)bits << 16); }

static inline float float_of_float16(uint16_t bits) {
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16, size = bits & 0x7fff;
    if (size < 0x400) return float_of_bits(sign | bits_of_float((float)size * 0x1p-24f));
    return float_of_bits(sign | ((size << 13) + (size < 0x7c00 ? 112u << 23 : 224u << 23)));
}

/* The nearest, or on a tie the even one. The value must be NaN, or lie within float16's range. */
static inline uint16_t float16_of_float(float value) {
    uint32_t sign = bits_of_float(value) >> 16 & 0x8000, size = bits_of_float(value) & 0x7fffffff;
    if (size > 255u << 23) return (uint16_t)(sign | 0x7e00);
    if (size < 113u << 23) return (uint16_t)(sign | (bits_of_float(float_of_bits(size) + 0.5f) & 0x7ff));
    return (uint16_t)(sign | (((size + 0xfff + (size >> 13 & 1)) >> 13) - (112 << 10)));
}
