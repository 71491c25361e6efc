/* nn/noise.py. */
#include "../isa/half.h"
#include "sampler.h"

Noise noise_at(const uint16_t *key_table, const uint16_t *round_table, const int32_t *seed, uint32_t position) {
    Noise noise = {.round_table = round_table};
    for (int place = 0; place < KEY_BYTES; place++) {
        uint8_t byte = (uint8_t)(place < 8 ? (uint32_t)seed[place] : position >> 8 * (place - 8));
        for (int round = 0; round < ROUNDS; round++) {
            noise.keys[round] += key_table[(place * 256 + byte) * ROUNDS + round];
        }
    }
    return noise;
}

float uniform(const Noise *noise, uint32_t id) {
    uint32_t left = id / LIMB, right = id;
    for (int round = 0; round < ROUNDS; round++) {
        uint32_t mixed = left + noise->round_table[(right + noise->keys[round]) % LIMB];
        left = right;
        right = mixed;
    }
    return (float)(right % LIMB * LIMB + left % LIMB + 1) * (float)((1 - 0x1p-24) / 0x1p24);
}

/* Our own, since systems' logarithms differ in their last bit. It is a power of two, and a series in the rest. */
float logarithm(float x) {
    int doublings = (int)((bits_of_float(x) + 0x004afb0d) >> 23) - 127; /* rounds up from the root of 2 */
    double rest = float_of_bits(bits_of_float(x) - ((uint32_t)doublings << 23));
    double ratio = (rest - 1) / (rest + 1), series = 0;
    static const double RECIPROCALS[] = {1. / 13, 1. / 11, 1. / 9, 1. / 7, 1. / 5, 1. / 3, 1};
    for (int term = 0; term < LENGTH(RECIPROCALS); term++) series = series * (ratio * ratio) + RECIPROCALS[term];
    return (float)(2 * ratio * series + doublings * 0x1.62e42fefa39efp-1);
}

int race(const Noise *noise, const float *weights, const int32_t *ids, uint32_t first_id, int count) {
    int winner = 0;
    float best = 0;
    for (int index = 0; index < count; index++) {
        if (!(weights[index] > 0)) continue;
        float drawn = uniform(noise, ids ? (uint32_t)ids[index] : first_id + index);
        if (weights[index] < best * (1 - drawn) * 0.99f) continue; /* the noise is over 1 - drawn, so it cannot win */
        float score = weights[index] / -logarithm(drawn);
        if (score > best || (score == best && ids && ids[index] < ids[winner])) {
            best = score;
            winner = index;
        }
    }
    return winner;
}
