/* A hybrid's layers, as in chain/convolve.c and chain/recur.c. A block along the grid's first axis takes a run, and
 * each thread takes one column of its state through the run's tokens. An operand's rows are `_width` apart. */
#pragma once

#include "functions.cuh"
#include "step.cuh"

struct Convolution {
    const Step *step;
    const float *x, *before, *after, *taps, *bias;
    float *state, *out;
};

template <class Op>
DEVICE void convolve(Convolution of) {
    constexpr int KEPT = Op::taps - 1;
    int channel = blockIdx.y * blockDim.x + threadIdx.x;
    if (!wait_if((int)blockIdx.x < of.step->runs) || channel >= Op::channels) return;
    Run run = of.step->run(blockIdx.x);
    float inputs[Op::taps], *state = of.state + (Offset)run.slot * KEPT * Op::channels + channel;
    UNROLL for (int tap = 0; tap < KEPT; tap++) inputs[tap] = run.start ? state[tap * Op::channels] : 0;
    for (Offset row = run.first_row; row < run.first_row + run.count; row++) {
        inputs[KEPT] = of.x[row * Op::x_width + channel];
        if (of.before) inputs[KEPT] *= of.before[row * Op::before_width + channel];
        float total = of.bias ? of.bias[channel] : 0;
        UNROLL for (int tap = 0; tap <= KEPT; tap++) total += inputs[tap] * of.taps[tap * Op::channels + channel];
        UNROLL for (int tap = 0; tap < KEPT; tap++) inputs[tap] = inputs[tap + 1];
        of.out[row * Op::channels + channel] = of.after ? total * of.after[row * Op::after_width + channel] : total;
    }
    UNROLL for (int tap = 0; tap < KEPT; tap++) state[tap * Op::channels] = inputs[tap];
}

struct Recurrence {
    const Step *step;
    const float *query, *key, *value, *decay, *rate;
    float *state, *out;
};

template <class Op>
DEVICE void recur(Recurrence of) {
    constexpr int WIDTH = Op::heads * Op::value_size, AT_ONCE = least(Op::key_size & -Op::key_size, 16);
    int column = blockIdx.y * blockDim.x + threadIdx.x, head = column / Op::value_size;
    if (!wait_if((int)blockIdx.x < of.step->runs) || column >= WIDTH) return;
    Run run = of.step->run(blockIdx.x);
    float *state =
        of.state + ((Offset)run.slot * Op::heads + head) * Op::key_size * Op::value_size + column % Op::value_size;
    for (int at = 0; !run.start && at < Op::key_size; at++) state[at * Op::value_size] = 0;

    for (Offset row = run.first_row; row < run.first_row + run.count; row++) {
        Offset shared = row * Op::key_width + head / (Op::heads / (Op::key_width / Op::key_size)) * Op::key_size;
        const float *key = of.key + shared, *query = of.query + shared;
        float decay = of.decay[row * Op::heads + head], fade = decay != decay ? decay : weight_below(0, decay);
        float added = of.value[row * WIDTH + column], result = 0;
        if (of.rate) {
            float rate = of.rate[row * Op::heads + head], recalled = 0;
            UNROLL_BY(16) for (int at = 0; at < Op::key_size; at++) {
                recalled = fmaf(key[at], state[at * Op::value_size], recalled);
            }
            added = fmaf(added, rate, recalled * (-rate * fade));
        }
        for (int first = 0; first < Op::key_size; first += AT_ONCE) { /* many loads go ahead of any store */
            float updated[AT_ONCE];
            UNROLL for (int each = 0; each < AT_ONCE; each++) {
                updated[each] = fmaf(added, key[first + each], state[(first + each) * Op::value_size] * fade);
                result = fmaf(query[first + each], updated[each], result);
            }
            UNROLL for (int each = 0; each < AT_ONCE; each++) {
                state[(first + each) * Op::value_size] = updated[each];
            }
        }
        of.out[row * WIDTH + column] = result;
    }
}
