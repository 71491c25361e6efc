/* Filters over a whole row, as in sampler/bands.c. One block does the row, and all its threads call each function. */
#pragma once

#include "sampling.cuh"

constexpr unsigned COIN = (1 << 23) - 1;
constexpr float FAR = 1e30f;
using Mass = unsigned long long; /* weights are added as integers, so in any order */

DEVICE Mass mass_of(float weight) { return weight > 0 ? (Mass)(weight * 0x1p40f) : 0; }

DEVICE Mass *mass_bins() {
    SHARED(Mass, bins, 256 + 2);
    return bins;
}

/* The logits of a row that are still kept: those from `low` to `high`. */
template <class Op>
struct Band {
    float *row, low, high;

    /* A thread takes its ids in order, which makes it one of the CPU's strands. */
    template <class Use>
    DEVICE void each(Use use) const {
        in_batches<4>(threadIdx.x, Op::num_valid, SAMPLER_THREADS, [&](int id) { return row[id]; }, [&](int, float x) {
            if (x >= low && x <= high) use(x);
        });
    }

    template <class MassOf>
    DEVICE Mass total(MassOf mass) const {
        Mass own = 0, *sum = mass_bins();
        each([&](float x) { own += mass(x); });
        __syncthreads();
        if (threadIdx.x == 0) *sum = 0;
        __syncthreads();
        if (own) atomicAdd(sum, own);
        __syncthreads();
        return *sum;
    }

    /* Shrink to the logits that pass a test, unless none does. */
    template <class Test>
    DEVICE void keep(Test passes) {
        float own_low = INFINITE, own_high = -INFINITE;
        each([&](float x) {
            if (passes(x)) own_low = smaller(x, own_low), own_high = larger(x, own_high);
        });
        own_low = -value_of(first_of_block(ranked(-own_low, 0)));
        own_high = value_of(first_of_block(ranked(own_high, 0)));
        if (own_low <= own_high) low = own_low, high = own_high;
    }

    /* The least of the keys up to which lies the `wanted` mass, or NaN. It is found a byte at a time. */
    template <class Key, class MassOf>
    DEVICE float edge(Key key, MassOf mass, Mass wanted) const {
        Mass *bins = mass_bins();
        unsigned known = 0;
        UNROLL_BY(1) for (int shift = 24; shift >= 0; shift -= 8) {
            __syncthreads();
            bins[threadIdx.x] = 0;
            __syncthreads();
            unsigned bin = 0;
            Mass own = 0; /* of a thread's latest keys, while they fall in one bin */
            each([&](float x) {
                unsigned rest = (order_of(key(x)) ^ known) >> shift;
                if (rest >= 256) return;
                if (rest != bin && own) atomicAdd(bins + bin, own), own = 0;
                bin = rest, own += mass(x);
            });
            if (own) atomicAdd(bins + bin, own);
            __syncthreads();
            if (threadIdx.x == 0) {
                for (bin = 0; bin < 255 && bins[bin] < wanted; bin++) wanted -= bins[bin];
                bins[256] = bin;
            }
            __syncthreads();
            known |= (unsigned)bins[256] << shift;
        }
        return value_in_order(known);
    }

    /* Keep the logits of the least keys, until they hold `share` of the `whole` mass. */
    template <class Key>
    DEVICE void keep_share(Key key, Weighing by, Mass whole, float share) {
        Mass wanted = share > 0 ? (Mass)((double)whole * share) : 0;
        float last_key = edge(key, [&](float x) { return mass_of(by(x)); }, wanted ? wanted : 1);
        keep([&](float x) { return !(key(x) > last_key); });
    }

    DEVICE double moment(double centre, bool is_squared, Mass count) const {
        SHARED(double, strands, SAMPLER_THREADS);
        double sum = 0;
        each([&](float x) { sum += is_squared ? (x - centre) * (x - centre) : x - centre; });
        __syncthreads();
        strands[threadIdx.x] = sum, sum = 0;
        __syncthreads();
        UNROLL_BY(8) for (int at = 0; at < SAMPLER_THREADS; at++) sum += strands[at];
        return sum / (int)count;
    }

    DEVICE void keep_near_peak(float sigmas) {
        Mass count = total([](float) { return (Mass)1; });
        double bound = high - sigmas * sqrt(moment(moment(0, false, count), true, count));
        if (bound > MASKED) low = larger((float)bound, low);
    }

    DEVICE void keep_likely(const Filters &filters) {
        auto key = [](float x) { return -x; };
        Weighing by{high, filters.temperature, -INFINITE};
        if (filters.top_k != OFF) {
            float last_key = edge(key, [](float) { return (Mass)1; }, filters.top_k);
            if (last_key == last_key) low = -last_key;
        }
        if (filters.top_p < 1) keep_share(key, by, total([&](float x) { return mass_of(by(x)); }), filters.top_p);
        if (filters.min_p > 0) keep([&](float x) { return !(by(x) < smaller(filters.min_p, 1)); });
    }

    DEVICE void keep_typical(float temperature, float typical_p) {
        Weighing by{high, temperature, -INFINITE};
        auto surprisal = [&](float x) { return smaller((by.peak - x) / temperature, FAR); };
        Mass whole = total([&](float x) { return mass_of(by(x)); });
        Mass of_surprisals = total([&](float x) { return mass_of(by(x) * surprisal(x)); });
        float entropy = whole ? (float)((double)of_surprisals / (double)whole) : 0;
        keep_share([&](float x) { return fabsf(surprisal(x) - entropy); }, by, whole, typical_p);
    }

    DEVICE void drop_top_choices(float threshold) {
        Weighing by{high, 1, -INFINITE};
        float bar = threshold * (float)((double)total([&](float x) { return mass_of(by(x)); }) * 0x1p-40);
        Band choices = *this;
        choices.keep([&](float x) { return x == high || by(x) >= bar; });
        high = choices.low;
    }
};

template <class Op>
DEVICE void cut_bands(const Draw<Op> &draw) {
    const Sampling &of = draw.of;
    float *row = draw.adjusted_logits();
    int slot = draw.run.slot;
    Ranked first = LAST;
    for (int id = threadIdx.x; id < Op::num_valid; id += SAMPLER_THREADS) first = earlier(first, ranked(row[id], id));
    Band<Op> band{row, value_in_order(order_of(MASKED) + 1), value_of(first_of_block(first))};
    if (status_at(band.high) != OK) return;

    if (of.top_n_sigma[slot] > 0) band.keep_near_peak(of.top_n_sigma[slot]);
    if (draw.cuts()) {
        Filters filters = draw.warm_filters();
        band.keep_likely(filters);
        if (draw.has_typical_p()) band.keep_typical(filters.temperature, of.typical_p[slot]);
        if (draw.has_xtc() && draw.noise().uniform(COIN) <= of.xtc_probability[slot]) {
            band.drop_top_choices(of.xtc_threshold[slot]);
        }
    }
    __syncthreads();
    for (int id = threadIdx.x; id < Op::num_valid; id += SAMPLER_THREADS) {
        if (!(row[id] >= band.low && row[id] <= band.high)) row[id] = -INFINITE;
    }
    __syncthreads();
}
