/* The sampler's arguments, and what they mean at one position: sampler/sampler.c, adjust.c and noise.c. */
#pragma once

#include "functions.cuh"
#include "ranking.cuh"
#include "step.cuh"

constexpr int SAMPLER_THREADS = 256, SHORTLIST = 128, TOP_LOGPROBS = 20, OFF = 1 << 23;
constexpr int SPAN = 256; /* ids that the dense path weighs together */
constexpr float MASKED = -3e38f;
enum { OK, IDLE, INVALID_LOGITS, ALL_MASKED };

/* One position's outputs. For a score, `logprob` is that of the target. */
struct Outcome {
    int token, status, accepted; /* `accepted` is in a run's first position */
    float logprob;
    int top_ids[TOP_LOGPROBS];
    float top_logprobs[TOP_LOGPROBS];
};

struct Sampling {
    const Step *step;
    const float *logits;
    /* By slot. */
    const int *prompt_length;
    const bool *reset;
    const int *seed;
    const float *temperature;
    const int *top_k;
    const float *top_p, *min_p, *repetition_penalty, *presence_penalty, *frequency_penalty;
    const int *min_tokens;
    const bool *logprobs;
    const int *repeat_last_n;
    const float *dry_multiplier, *dry_base;
    const int *dry_allowed_length, *dry_penalty_last_n, *dry_start;
    const float *top_n_sigma, *typical_p, *xtc_probability, *xtc_threshold;
    const int *stop_token_ids, *logit_bias_ids;
    const float *logit_bias_values;
    unsigned *history; /* for each id, twice its count in the output, plus 1 if it has been seen at all */
    int *latest;
    int *ring; /* the token of position p is at p % Op::remembered */
    const bool *dry_breakers;

    const unsigned short *key_table, *round_table;
    int room;        /* for draws. A draw is a position of a run */
    float *adjusted; /* by draw: a row of logits, and then one of tallies */
    char *surveys;   /* by draw, and then by pick */
    Outcome *drawn, *scored;
    float *probs;
};

struct Filters {
    bool greedy;
    float temperature, top_p /* 2 when off */, min_p;
    int top_k; /* 1 when greedy */
};

struct Penalties {
    float repetition, presence, frequency;

    /* `seen` is the id's word of the history. */
    DEVICE float operator()(float logit, unsigned seen) const {
        if (repetition != 1 && seen & 1) logit = logit > 0 ? logit / repetition : logit * repetition;
        if (presence != 0 && seen > 1) logit -= presence;
        return frequency != 0 ? logit - (float)(seen / 2) * frequency : logit;
    }
};

class Noise {
    static constexpr int LIMB = 1 << 12, ROUNDS = 6, KEY_BYTES = 11;
    const unsigned short *round_table;
    unsigned keys[ROUNDS];

public:
    DEVICE Noise(const Sampling &of, int slot, unsigned position) : round_table(of.round_table), keys{} {
        UNROLL for (int place = 0; place < KEY_BYTES; place++) {
            unsigned byte = (place < 8 ? of.seed[slot * 8 + place] : position >> 8 * (place % 8)) & 0xff;
            UNROLL for (int round = 0; round < ROUNDS; round++) {
                keys[round] += of.key_table[(place * 256 + byte) * ROUNDS + round];
            }
        }
    }

    DEVICE float uniform(unsigned id) const {
        unsigned left = id / LIMB, right = id;
        UNROLL for (int round = 0; round < ROUNDS; round++) {
            unsigned mixed = left + round_table[(right + keys[round]) % LIMB];
            left = right, right = mixed;
        }
        return (float)(right % LIMB * LIMB + left % LIMB + 1) * (float)((1 - 0x1p-24) / 0x1p24);
    }

    /* The largest weight over its noise comes first. Without a weight, an entry comes last. */
    DEVICE Ranked entry(float weight, unsigned id, int index) const {
        return weight > 0 ? ranked(weight / -logarithm(uniform(id)), index) : LAST;
    }
};

/* One position of a run. Its drafts so far count as history, since it matters only if they are accepted. */
template <class Op>
struct Draw {
    const Sampling &of;
    Run run;
    int index, number; /* among the step's draws, and among the run's */
    int settled, position, generated;

    DEVICE Draw(const Sampling &sampling, int at) : of(sampling), index(at), number(at % Op::positions) {
        run = of.step->run(at / Op::positions);
        settled = run.count - run.drafts, position = run.start + settled + number;
        generated = position - of.prompt_length[run.slot];
    }

    DEVICE bool happens() const { return settled && run.picks && generated >= number && number <= run.drafts; }
    DEVICE int pick() const { return run.first_pick + run.picks - run.drafts - 1 + number; }
    DEVICE const float *logits() const { return of.logits + (Offset)pick() * Op::vocab; }
    DEVICE float *adjusted_logits() const { return of.adjusted + (Offset)index * 2 * Op::vocab; }
    DEVICE unsigned *tallies() const { return (unsigned *)(adjusted_logits() + Op::vocab); }
    DEVICE unsigned *history() const { return of.history + (Offset)run.slot * Op::vocab; }
    DEVICE int draft(int at) const { return of.step->words(of.step->ids_at)[run.first_row + settled + at]; }
    DEVICE Noise noise() const { return Noise(of, run.slot, position + Op::ahead); }

    DEVICE int &in_ring(int at) const { return of.ring[(Offset)run.slot * Op::remembered + at % Op::remembered]; }
    /* How many tokens a window of `last_n` holds. One below 0 has all that are remembered. */
    DEVICE int reach(int last_n) const { return min(min(position, Op::remembered), last_n < 0 ? position : last_n); }
    /* The token that has `back` others after it. The step's own may not be in the ring yet. */
    DEVICE int earlier(int back) const {
        int at = position - 1 - back;
        return at < run.start ? in_ring(at) : of.step->id(run.first_row + at - run.start, run.slot, of.latest);
    }

    /* Which of the built-in processors are on, as in `built_in_of`. */
    DEVICE int window() const {
        Penalties by = own_penalties();
        return by.repetition != 1 || by.presence != 0 || by.frequency != 0 ? of.repeat_last_n[run.slot] : -1;
    }
    DEVICE bool has_dry() const {
        return of.dry_multiplier[run.slot] > 0 && of.dry_base[run.slot] >= 1 && of.dry_penalty_last_n[run.slot];
    }
    DEVICE bool has_typical_p() const { return of.typical_p[run.slot] < 1 && of.temperature[run.slot] > 0; }
    DEVICE bool has_xtc() const { return of.xtc_probability[run.slot] > 0 && of.xtc_threshold[run.slot] <= 0.5f; }
    DEVICE bool cuts() const { return (has_typical_p() || has_xtc()) && !warm_filters().greedy; }
    DEVICE bool has_bands() const { return cuts() || of.top_n_sigma[run.slot] > 0; }
    DEVICE bool has_built_in() const { return has_bands() || has_dry() || window() >= 0; }

    DEVICE int stops() const { return generated < of.min_tokens[run.slot] ? of.step->stops : 0; }
    DEVICE int stop_id(int at) const { return of.stop_token_ids[run.slot * of.step->stops + at]; }
    DEVICE int bias_id(int at) const { return of.logit_bias_ids[run.slot * of.step->biases + at]; }
    DEVICE float bias(int at) const { return of.logit_bias_values[run.slot * of.step->biases + at]; }

    DEVICE Filters filters_at(float temperature) const {
        float top_p = of.top_p[run.slot];
        int top_k = of.top_k[run.slot];
        bool greedy = temperature <= 0 || top_k == 1 || top_p <= 0;
        top_k = top_k > 0 && top_k < Op::num_valid ? min(top_k, Op::max_top_k) : OFF;
        return {greedy, larger(temperature, 1.2e-38f), top_p < 1 && !greedy ? top_p : 2, of.min_p[run.slot],
                greedy ? 1 : top_k};
    }

    /* As they are ahead of XTC, where a temperature of 0 is not yet greedy. */
    DEVICE Filters warm_filters() const {
        return filters_at(of.temperature[run.slot] > 0 ? of.temperature[run.slot] : 1);
    }

    /* Those that the draw itself applies. */
    DEVICE Filters filters() const {
        Filters by = filters_at(of.temperature[run.slot]);
        return cuts() ? Filters{by.greedy, by.temperature, 2, 0, by.greedy ? 1 : OFF} : by;
    }

    /* A bit for each id, or NULL. */
    DEVICE const unsigned *mask() const {
        int row = of.step->mask_index_at ? of.step->words(of.step->mask_index_at)[index] : -1;
        return row < 0 ? nullptr
                       : (const unsigned *)of.step->words(of.step->masks_at) + (Offset)row * divide_up(Op::vocab, 32);
    }

    /* Those that go by the whole history. */
    DEVICE Penalties penalties() const { return window() < 0 ? own_penalties() : Penalties{1, 0, 0}; }
    DEVICE Penalties own_penalties() const {
        return {of.repetition_penalty[run.slot], of.presence_penalty[run.slot], of.frequency_penalty[run.slot]};
    }

    DEVICE unsigned with_drafts(unsigned seen, int id) const {
        UNROLL_BY(1) for (int at = 0; Op::positions > 1 && at < number; at++) {
            seen = draft(at) == id ? (seen + 2) | 1 : seen;
        }
        return seen;
    }

    DEVICE float adjusted(float logit, int id) const {
        if (mask() && !(mask()[id / 32] >> id % 32 & 1)) return -INFINITE;
        float lift = 0;
        for (int at = 0; at < of.step->biases; at++) lift += bias_id(at) == id ? bias(at) : 0;
        for (int at = 0, count = stops(); at < count; at++) lift += stop_id(at) == id ? -INFINITE : 0;
        return penalties()(logit + lift, with_drafts(history()[id], id));
    }

    /* The most that a token can reach whose raw logit is at most `logit`. */
    DEVICE float ceiling(float logit) const {
        float lift = 0, reward = smaller(of.repetition_penalty[run.slot], 1);
        for (int at = 0; at < of.step->biases; at++) lift += larger(bias(at), 0);
        logit += lift;
        return larger(logit / reward, logit * reward) - smaller(of.presence_penalty[run.slot], 0) -
               (float)generated * smaller(of.frequency_penalty[run.slot], 0);
    }
};

DEVICE int status_at(float peak) { return !(peak < INFINITE) ? INVALID_LOGITS : peak <= MASKED ? ALL_MASKED : OK; }
