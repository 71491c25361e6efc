/* An exact draw over the whole vocabulary, as in sampler/dense.c. The whole block calls each function. */
#pragma once

#include "survey.cuh"

constexpr unsigned FIRST_NOISE_ID = 1 << 23;

/* One thread adds, in order and in double precision. The others bring it the values. */
DEVICE float sum_in_order(const float *values, int count) {
    constexpr int AT_ONCE = 1024;
    SHARED(float, staged, AT_ONCE);
    SHARED(float, result, 1);
    double total = 0;
    for (int first = 0; first < count; first += AT_ONCE) {
        int length = min(AT_ONCE, count - first);
        __syncthreads();
        for (int at = threadIdx.x; at < length; at += SAMPLER_THREADS) staged[at] = values[first + at];
        __syncthreads();
        if (threadIdx.x) continue;
        UNROLL_BY(16) for (int at = 0; at < length; at++) total += staged[at];
        *result = (float)total;
    }
    __syncthreads();
    return *result;
}

/* As the CPU's `total_weight`, which rounds after every 256 spans. */
DEVICE float total_weight(const float *masses, int spans) {
    double total = 0;
    for (int first = 0; first < spans; first += 256) total += sum_in_order(masses + first, min(256, spans - first));
    return (float)total;
}

template <class Weights>
DEVICE int race(const Noise &noise, unsigned first_id, int count, Weights weight_at) {
    Ranked first = LAST;
    for (int at = threadIdx.x; at < count; at += SAMPLER_THREADS) {
        first = earlier(first, noise.entry(weight_at(at), first_id + at, at));
    }
    first = first_of_block(first);
    return first == LAST ? 0 : id_of(first);
}

template <class Op>
struct Dense {
    static constexpr int SPANS = Survey<Op>::VALID_SPANS;
    const float *row;
    Survey<Op> &survey;
    Filters filters;
    Weighing by; /* its floor is below the logits that are still in the draw */

    DEVICE explicit Dense(const Draw<Op> &draw)
        : row(draw.adjusted_logits()),
          survey(Survey<Op>::of_draw(draw.of, draw.index)),
          filters(draw.filters()),
          by{value_of(survey.best), filters.temperature, -INFINITE} {}

    /* Draw a span by its mass, and then an id in it. */
    DEVICE int propose(const Noise &noise, unsigned first_id, const float *masses) const {
        int start = race(noise, first_id, SPANS, [&](int span) { return masses[span]; }) * SPAN;
        int length = min(SPAN, Op::num_valid - start);
        return start + race(noise, first_id + SPANS, length, [&](int at) { return by(row[start + at]); });
    }

    DEVICE bool may_reject(int id) const {
        return by(row[id]) > 0 && (filters.top_p < 1 || by(row[id]) < filters.min_p);
    }

    /* Write the masses above the floor. Only the spans that reach it are read. */
    DEVICE void reweigh(float *masses) const {
        SHARED(int, count, 1);
        __syncthreads();
        if (threadIdx.x == 0) *count = 0;
        __syncthreads();
        for (int span = threadIdx.x; span < SPANS; span += SAMPLER_THREADS) {
            if (survey.peaks[span] > by.floor) survey.heavy[atomicAdd(count, 1)] = span;
            else masses[span] = 0;
        }
        __syncthreads();
        for (int at = threadIdx.x / GROUP; at < *count; at += SAMPLER_THREADS / GROUP) {
            weigh_span(row, Op::num_valid, survey.heavy[at], by, masses);
        }
        __syncthreads();
    }

    /* Put the floor just below the kth logit. */
    DEVICE void keep_top_k() {
        auto item_at = survey.items(row);
        Ranked bound = bound_of_first(filters.top_k, survey.count(), item_at, ranking_space()), last = 0;
        for (int at = threadIdx.x; at < survey.count(); at += SAMPLER_THREADS) {
            if (item_at(at) <= bound && item_at(at) > last) last = item_at(at);
        }
        float kth = value_of(~first_of_block(~last));
        by.floor = kth == -INFINITE ? kth : value_in_order(order_of(kth) - (kth == 0 ? 2 : 1));
        reweigh(survey.masses);
    }

    /* If top-p or min-p rejects a proposal, draw again from the larger logits. */
    DEVICE int rejection_draw(const Noise &noise) {
        float limit = 0;
        for (unsigned round = 0;; round++) {
            int id = propose(noise, FIRST_NOISE_ID + round * (SPANS + SPAN), round ? survey.above : survey.masses);
            if (!may_reject(id)) return id;
            bool is_rare = by(row[id]) < filters.min_p;
            bool is_known = !round && filters.top_k == OFF; /* from `weigh_above` */
            if (!round) limit = filters.top_p * (is_known ? survey.total : sum_in_order(survey.masses, SPANS));
            by.floor = row[id];
            if (!is_known) reweigh(survey.above);
            float above = sum_in_order(survey.above, SPANS);
            if (!(above > 0 && (above >= limit || is_rare))) return id;
        }
    }

    DEVICE void write_probs(float *probs) {
        float limit = filters.top_p * total_weight(survey.masses, SPANS);
        unsigned outside = order_of(by.floor), inside = order_of(by.peak);
        while (filters.top_p < 1 && outside + 1 < inside) {
            unsigned middle = outside + (inside - outside) / 2;
            by.floor = value_in_order(middle);
            reweigh(survey.above);
            if (total_weight(survey.above, SPANS) >= limit) outside = middle;
            else inside = middle;
        }
        by.floor = value_in_order(outside);
        for (int id = threadIdx.x; id < Op::num_valid; id += SAMPLER_THREADS) {
            probs[id] = by(row[id]) >= filters.min_p ? by(row[id]) : 0;
        }
        float total = sum_in_order(probs, Op::num_valid);
        for (int id = threadIdx.x; id < Op::num_valid; id += SAMPLER_THREADS) probs[id] /= total;
    }

    /* Returns the status. */
    DEVICE int draw(const Noise &noise, int &token, float *probs) {
        if (int status = status_at(by.peak); status != OK) return status;
        if (filters.greedy) {
            token = id_of(survey.best);
            if (probs && threadIdx.x == 0) probs[token] = 1;
            return OK;
        }
        if (filters.top_k != OFF) keep_top_k();
        token = Dense(*this).rejection_draw(noise);
        if (probs) write_probs(probs);
        return OK;
    }
};

/* The third pass. With no top-k, the test of the first proposal weighs most of the row, so all the chunks share it.
 * One more block along the grid's second axis adds up the masses meanwhile. */
template <class Op>
DEVICE void weigh_above(Sampling of) {
    if (!wait_if(is_surveyed<Op>(of, blockIdx.x))) return;
    Draw<Op> draw(of, blockIdx.x);
    Filters filters = draw.filters();
    if (!draw.happens() || filters.top_k != OFF || !(filters.top_p < 1 || filters.min_p > 0)) return;
    Dense<Op> dense(draw);
    if (status_at(dense.by.peak) != OK) return;
    if (blockIdx.y == gridDim.y - 1) {
        float total = sum_in_order(dense.survey.masses, dense.SPANS);
        if (threadIdx.x == 0) dense.survey.total = total;
        return;
    }
    dense.by.floor = dense.row[dense.propose(draw.noise(), FIRST_NOISE_ID, dense.survey.masses)];
    weigh_chunk<Op>(dense.row, Op::num_valid, dense.by, dense.survey.above);
}
