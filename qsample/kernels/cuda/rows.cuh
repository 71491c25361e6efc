/* The operations on one token's row, each as in the file of its name in chain/.
 *
 * A block of threads takes a row through several of them in one launch, and every pointer to a value is to that row.
 * Those that use EACH_COLUMN alone can also share a wide row out over the grid's second axis. */
#pragma once

#include "adapters.cuh"
#include "rounding.cuh"
#include "step.cuh"

#define EACH_COLUMN(at, width) \
    for (int at = blockIdx.y * blockDim.x + threadIdx.x; at < (width); at += gridDim.y * blockDim.x)

/* Such a launch begins with this. `rows` is the step's count of tokens, or of picks. */
DEVICE bool has_a_row(const int *rows) { return wait_if((int)blockIdx.x < *rows); }

struct Row {
    const float *x;
    float *out;
};

struct OfStep {
    const Step *step;
    const int *latest;
    const float *all; /* what a pick takes a row of */
    float *out;
};

template <class Op>
DEVICE void ids(OfStep of) {
    EACH_COLUMN(at, 1) of.out[at] = (float)of.step->id(blockIdx.x, of.step->run_of_row(blockIdx.x).slot, of.latest);
}

template <class Op>
DEVICE void positions(OfStep of) {
    Run run = of.step->run_of_row(blockIdx.x);
    EACH_COLUMN(at, 1) of.out[at] = (float)(run.start + (int)blockIdx.x - run.first_row);
}

template <class Op>
DEVICE void pick(OfStep of) {
    Run run = of.step->run_of_pick(blockIdx.x);
    Offset row = run.first_row + run.count - run.picks + (int)blockIdx.x - run.first_pick;
    EACH_COLUMN(at, Op::width) of.out[at] = of.all[row * Op::width + at];
}

struct Lookup {
    const float *x;
    const void *weight, *scales, *zeros;
    const Lora *loras;
    const float *shrunk;
    float *out;
};

template <class Op>
DEVICE void lookup(Lookup of) {
    EACH_COLUMN(at, Op::parts * Op::columns) {
        int id = index_below(of.x[at / Op::columns], Op::rows);
        Offset place = (Offset)id * Op::columns + at % Op::columns;
        if (id < 0) {
            of.out[at] = NOT_A_NUMBER;
        } else if constexpr (Op::bits == 0) {
            of.out[at] = widened(((const typename Op::Float *)of.weight)[place]);
        } else {
            int byte = ((const unsigned char *)of.weight)[place * Op::bits / 8];
            int block = at % Op::columns / Op::block, zero = 1 << (Op::bits - 1);
            if (Op::has_zeros) zero = zero_in<Op>(byte_of_zero<Op>(of.zeros, id, block), block);
            int value = (Op::bits == 4 ? byte >> place % 2 * 4 & 15 : byte) - zero;
            of.out[at] = (float)value * widened(((const typename Op::Float *)of.scales)[place / Op::block]);
        }
        if (of.loras && id >= 0) of.out[at] = expanded(of.out[at], of.loras, of.shrunk, at);
    }
}

struct Norm {
    const float *x, *weight, *bias;
    float *out;
};

/* A group of lanes takes each part. If there is only one, every group sums it, and they share its columns. */
template <class Op>
DEVICE void norm(Norm of) {
    int lanes = Op::parts == 1 ? blockDim.x : GROUP;
    for (int part = threadIdx.x / lanes; part < Op::parts; part += blockDim.x / lanes) {
        const float *x = of.x + part * Op::width;
        float mean = 0;
        for (int at = threadIdx.x * WARP; !part && at < Op::width; at += lanes * WARP) prefetch(of.weight + at);
        if (Op::centred) {
            UNROLL_BY(16) for (int at = threadIdx.x % GROUP; at < Op::width; at += GROUP) mean += x[at];
            mean = sum_of_group(mean) / (float)Op::width;
        }
        auto value_at = [&](int at) { return Op::centred ? x[at] - mean : x[at]; };
        float factor = norm_factor<Op::width>(value_at, Op::epsilon);
        for (int at = threadIdx.x % lanes; at < Op::width; at += lanes) {
            float value = value_at(at) * factor * of.weight[at];
            of.out[part * Op::width + at] = of.bias ? value + of.bias[at] : value;
        }
    }
}

template <class Op>
DEVICE void quantize(Row of) {
    round_rows<Op, least(4, divide_up(Op::parts * Op::columns, 2048))>(
        Op::parts, [&](int part) { return of.x + part * Op::columns; }, (char *)of.out);
}

struct Angles {
    const float *x, *frequencies;
    float *out;
};

template <class Op>
DEVICE void angles(Angles of) {
    EACH_COLUMN(pair, Op::pairs) {
        double angle = *of.x * of.frequencies[pair];
        float cosine = NOT_A_NUMBER, sine = NOT_A_NUMBER;
        if (angle < 0x1p24 && angle > -0x1p24) {
            double quarters = (angle * 0x1.45f306dc9c883p-1 + 0x1.8p52) - 0x1.8p52;
            double rest = (angle - quarters * 0x1.921fb54p0) - quarters * 0x1.10b4611a62633p-30;
            double square = rest * rest, even = 1, odd = 1;
            UNROLL for (int power = 16; power; power -= 2) {
                even = 1 - even * square * (1.0 / (power * (power - 1)));
                odd = 1 - odd * square * (1.0 / (power * (power + 1)));
            }
            auto turned = [&](int turns) { return (float)(turns & 1 ? -odd * rest : even) * (turns & 2 ? -1 : 1); };
            cosine = turned((int)quarters), sine = turned((int)quarters + 3);
        }
        of.out[pair] = cosine * Op::scale;
        of.out[Op::pairs + pair] = sine * Op::scale;
    }
}

struct Pair {
    const float *x, *other;
    float *out;
};

/* `other` is the angles. */
template <class Op>
DEVICE void rotate(Pair of) {
    EACH_COLUMN(at, Op::width) {
        int place = at % Op::size, pair = Op::interleaved ? place / 2 : place % most(Op::pairs, 1);
        int apart = Op::interleaved ? 1 : Op::pairs;
        float value = of.x[at];
        if (place < 2 * Op::pairs) {
            float cosine = of.other[pair], sine = of.other[Op::pairs + pair];
            bool is_first = Op::interleaved ? place % 2 == 0 : place < Op::pairs;
            value = is_first ? value * cosine - of.x[at + apart] * sine : value * cosine + of.x[at - apart] * sine;
        }
        of.out[at] = value;
    }
}

/* `other` is the factor. Each operand's parts are `_width` apart. */
template <class Op>
DEVICE void gate(Pair of) {
    EACH_COLUMN(at, Op::parts * Op::width) {
        int part = at / Op::width, column = at % Op::width;
        float value = of.x[part * Op::x_width + column], by = of.other ? of.other[part * Op::other_width + column] : 1;
        if (Op::activation == Gate::clamped_silu) {
            value = smaller(Op::limit, value);
            value = value / (exponential(value * -Op::alpha) + 1.f);
            by = larger(-Op::limit, smaller(Op::limit, by)) + 1.f;
        } else {
            value = activated(Op::activation, value);
        }
        of.out[at] = value * by;
    }
}

enum class Function {
    add,
    subtract,
    multiply,
    divide,
    maximum,
    minimum,
    greater,
    at_least,
    equal,
    where,
    root,
    floor,
    truncate,
    magnitude,
    sign
};

DEVICE float mapped(Function function, float a, float b, float c) {
    switch (function) {
    case Function::add: return a + b;
    case Function::subtract: return a - b;
    case Function::multiply: return a * b;
    case Function::divide: return a / b;
    case Function::maximum: return a > b || a != a ? a : b;
    case Function::minimum: return a < b || a != a ? a : b;
    case Function::greater: return a > b;
    case Function::at_least: return a >= b;
    case Function::equal: return a == b;
    case Function::where: return a != 0 ? b : c;
    case Function::root: return sqrtf(a);
    case Function::floor: return floorf(a);
    case Function::truncate: return truncf(a);
    case Function::magnitude: return fabsf(a);
    default: return a > 0 ? 1 : a < 0 ? -1 : a;
    }
}

struct Sources {
    const float *a, *b, *c, *d;
    const int
        *columns; /* of `arrange`: for each column of the result, 4 times the one that it takes, plus the operand */
    float *out;
};

/* An operand's `_step` is 0 if it has a single column. */
template <class Op>
DEVICE void map(Sources of) {
    EACH_COLUMN(at, Op::width) {
        float b = of.b ? of.b[at * Op::b_step] : 0, c = of.c ? of.c[at * Op::c_step] : 0;
        of.out[at] = mapped(Op::function, of.a[at * Op::a_step], b, c);
    }
}

template <class Op>
DEVICE void arrange(Sources of) {
    EACH_COLUMN(at, Op::width) {
        int source = of.columns[at] % 4;
        of.out[at] = (source == 0 ? of.a : source == 1 ? of.b : source == 2 ? of.c : of.d)[of.columns[at] / 4];
    }
}

template <class Op>
DEVICE void sum(Row of) {
    EACH_COLUMN(part, Op::parts) {
        double total = 0;
        UNROLL_BY(8) for (int at = 0; at < Op::width; at++) total += of.x[part * Op::width + at];
        of.out[part] = (float)total;
    }
}

template <class Op>
DEVICE void logarithms(Row of) {
    EACH_COLUMN(at, Op::width) {
        float x = of.x[at];
        if (!(x > 0 && x < INFINITE)) of.out[at] = x == 0 ? -INFINITE : x > 0 ? x : NOT_A_NUMBER;
        else of.out[at] = x < 0x1p-126f ? logarithm(x * 0x1p24f) - logarithm(0x1p24f) : logarithm(x);
    }
}

template <class Op>
DEVICE void softplus(Row of) {
    EACH_COLUMN(at, Op::width) {
        float x = of.x[at], small = weight_below(0, -fabsf(x)), total = 1 + small;
        of.out[at] = (x < 0 ? 0 : x) + (total > 1 ? logarithm(total) * (small / (total - 1)) : small);
    }
}
