/* The sampler's last kernel, a block for each run, as in sampler/draw.c; and the scorer of sampler/scorer.c. */
#pragma once

#include "dense.cuh"

/* The largest raw logits, adjusted and in descending order, in shared memory. */
struct Shortlist {
    float values[SHORTLIST], weights[SHORTLIST];
    int ids[SHORTLIST], kept;
    float total; /* of the weights that are kept */

    /* Equal values keep the order of their raw logits. */
    template <class Op>
    DEVICE void fill(const Draw<Op> &draw, const Ranked *best, int count) {
        int own = threadIdx.x, place = 0;
        float value = 0;
        if (own < count) weights[own] = value = draw.adjusted(value_of(best[own]), id_of(best[own]));
        __syncthreads();
        if (own < count) {
            UNROLL_BY(8) for (int other = 0; other < count; other++) {
                place += ranked(weights[other], other) < ranked(value, own);
            }
            values[place] = value, ids[place] = id_of(best[own]);
        }
        __syncthreads();
    }

    /* Whether no token that reaches at most `outside` could change what the filters keep. */
    DEVICE bool is_certain(const Filters &by, int count, float outside) const {
        if (outside <= MASKED || (by.top_k <= count && values[by.top_k - 1] > outside)) return true;
        return by.top_p > 1 && Weighing{values[0], by.temperature, -INFINITE}(outside) < by.min_p;
    }

    DEVICE int with_ties(int some, int count) const {
        while (some < count && values[some] == values[some - 1]) some++;
        return some;
    }

    /* Weigh the entries, and count those that the filters keep. */
    DEVICE void cut(const Filters &by, int count) {
        int own = threadIdx.x;
        if (own < count) weights[own] = Weighing{values[0], by.temperature, -INFINITE}(values[own]);
        __syncthreads();
        if (own == 0) {
            count = with_ties(min(by.top_k, count), count);
            double whole = 0, before = weights[0];
            for (int at = 0; at < count; at++) whole += weights[at];
            int some = 1;
            while (some < count && (float)before < by.top_p * (float)whole && weights[some] >= by.min_p) {
                before += weights[some++];
            }
            kept = with_ties(some, count);
            while (some < kept) before += weights[some++];
            total = (float)before;
        }
        __syncthreads();
    }

    DEVICE int draw(const Filters &by, const Noise &noise, int count, float *probs) {
        cut(by, count);
        int own = threadIdx.x;
        Ranked entry = own >= kept ? LAST
                       : by.greedy ? ranked(0, ids[own])
                                   : noise.entry(weights[own], ids[own], ids[own]);
        entry = first_of_block(entry);
        int token = entry == LAST ? ids[0] : id_of(entry);
        if (probs && by.greedy && own == 0) probs[token] = 1;
        if (probs && !by.greedy && own < kept) probs[ids[own]] = weights[own] / total;
        return token;
    }
};

/* The raw logits' log-probabilities: those of `token`, and of the first `count` of `best`. */
template <class Op>
DEVICE void write_logprobs(const float *logits, const Survey<Op> &survey, const Ranked *best, int count, int token,
                           Outcome &out) {
    float normaliser = count ? logarithm(total_weight(survey.masses, survey.SPANS)) + value_of(best[0]) : NOT_A_NUMBER;
    int own = threadIdx.x;
    if (own == 0) out.logprob = logits[token] - normaliser;
    if (own < TOP_LOGPROBS) out.top_logprobs[own] = own < count ? value_of(best[own]) - normaliser : -INFINITE;
}

DEVICE void write_top_ids(const Ranked *best, int count, Outcome &out) {
    if (int own = threadIdx.x; own < TOP_LOGPROBS) out.top_ids[own] = own < count ? id_of(best[own]) : -1;
}

/* Returns the status. */
template <class Op>
DEVICE int sample_at(const Draw<Op> &draw, int &token) {
    constexpr int COUNT = least(SHORTLIST, Op::num_valid);
    SHARED(Ranked, best, COUNT);
    SHARED(Shortlist, list, 1);
    const Sampling &of = draw.of;
    const Survey<Op> &raw = Survey<Op>::of_pick(of, draw.pick());
    Filters filters = draw.filters();
    Noise noise = draw.noise();
    if (!(value_of(raw.best) < INFINITE)) return INVALID_LOGITS;
    sort_first<COUNT>(raw.count(), raw.items(draw.logits()), best);
    write_top_ids(best, COUNT, of.drawn[draw.index]);

    list->fill(draw, best, COUNT);
    float outside = COUNT == Op::num_valid ? -INFINITE : draw.ceiling(value_of(best[COUNT - 1]));
    float *probs = of.probs ? of.probs + (Offset)draw.index * Op::vocab : nullptr;
    int status = status_at(list->values[0]);
    bool is_dense = draw.has_built_in() || !list->is_certain(filters, COUNT, outside);
    if (is_dense) status = Dense<Op>(draw).draw(noise, token, probs);
    else if (status == OK) token = list->draw(filters, noise, COUNT, probs);
    if (status == OK && of.logprobs[draw.run.slot]) {
        write_logprobs(draw.logits(), raw, best, COUNT, token, of.drawn[draw.index]);
    }
    return status;
}

/* A draft that equals the token drawn lets the next position count. */
template <class Op>
DEVICE void sample_run(Sampling of) {
    int first = blockIdx.x * Op::positions, accepted = 0;
    if (!wait_if((int)blockIdx.x < of.step->runs)) return;
    for (int at = threadIdx.x; at < Op::positions; at += SAMPLER_THREADS) {
        of.drawn[first + at] = {-1, IDLE, 0, 0, {}, {}};
    }
    for (Offset at = threadIdx.x; of.probs && at < (Offset)Op::positions * Op::vocab; at += SAMPLER_THREADS) {
        of.probs[(Offset)first * Op::vocab + at] = 0;
    }
    for (; accepted < Op::positions; accepted++) {
        Draw<Op> draw(of, first + accepted);
        if (!draw.happens()) return;
        __syncthreads();
        int token = -1, status = sample_at(draw, token);
        if (threadIdx.x == 0) {
            of.drawn[draw.index].token = of.latest[draw.run.slot] = token, of.drawn[draw.index].status = status;
        }
        if (status != OK || accepted == draw.run.drafts || token != draw.draft(accepted)) break;
    }
    __syncthreads();
    if (threadIdx.x) return;
    Draw<Op> draw(of, first);
    for (int at = 0; at < accepted; at++) {
        draw.history()[draw.draft(at)] = (draw.history()[draw.draft(at)] + 2) | 1;
        draw.in_ring(draw.position + at) = draw.draft(at);
    }
    of.drawn[first].accepted = accepted;
}

/* A block for each pick. Logits that the sampler would refuse give the target NaN. */
template <class Op>
DEVICE void score(Sampling of) {
    constexpr int COUNT = least(TOP_LOGPROBS, Op::num_valid);
    SHARED(Ranked, best, COUNT);
    int pick = blockIdx.x;
    if (!wait_if(pick < of.step->picks)) return;
    int target = of.step->words(of.step->targets_at)[pick];
    if (target < 0) { /* the step picked this token only to sample after it */
        if (threadIdx.x == 0) of.scored[pick] = {};
        return;
    }
    const float *logits = of.logits + (Offset)pick * Op::vocab;
    const Survey<Op> &raw = Survey<Op>::of_pick(of, pick);
    int count = fabsf(value_of(raw.best)) < INFINITE ? COUNT : 0;
    if (count) sort_first<COUNT>(raw.count(), raw.items(logits), best);
    write_top_ids(best, count, of.scored[pick]);
    write_logprobs(logits, raw, best, count, target, of.scored[pick]);
}
