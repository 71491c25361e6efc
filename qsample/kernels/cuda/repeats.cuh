/* The built-in processors that read a slot's tokens in their order, as in sampler/repeats.c, for one chunk of ids. */
#pragma once

#include "chunks.cuh"

constexpr int MAX_REPEAT = 256;
constexpr float MOST_PENALTY = 1e30f;

/* Calls `change(logit, tally)` for each id that `tally_tokens(tallies)` has given a tally. */
template <class Op, class Tally, class Change>
DEVICE void change_by_tallies(const Draw<Op> &draw, Chunk<Op> chunk, Tally tally_tokens, Change change) {
    unsigned *tallies = draw.tallies();
    float *logits = draw.adjusted_logits();
    chunk.zero(tallies, Op::num_valid);
    tally_tokens(tallies);
    __syncthreads();
    chunk.each(
        Op::num_valid, [&](int id) { return __ldcg(tallies + id); },
        [&](int id, unsigned tally) {
            if (tally) logits[id] = change(logits[id], tally);
        });
    __syncthreads();
}

template <class Op>
DEVICE void penalise_window(const Draw<Op> &draw, Chunk<Op> chunk) {
    auto count_tokens = [&](unsigned *counts) {
        for (int back = threadIdx.x, end = draw.reach(draw.window()); back < end; back += SAMPLER_THREADS) {
            if (int id = draw.earlier(back); chunk.holds(id, Op::num_valid)) atomicAdd(counts + id, 1u);
        }
    };
    Penalties penalties = draw.own_penalties();
    change_by_tallies(draw, chunk, count_tokens, [&](float x, unsigned count) { return penalties(x, 2 * count + 1); });
}

/* Each thread lengthens its own matches, until their penalties can grow no more. */
template <class Op>
DEVICE void subtract_dry(const Draw<Op> &draw, Chunk<Op> chunk) {
    const Sampling &of = draw.of;
    int slot = draw.run.slot, allowed = of.dry_allowed_length[slot], count = draw.reach(of.dry_penalty_last_n[slot]);
    const bool *breakers = of.dry_breakers + (Offset)slot * Op::vocab;
    auto is_breaker = [&](int id) { return id >= 0 && id < Op::vocab && breakers[id]; };
    int longest = max(min(min(draw.position - of.dry_start[slot], allowed + MAX_REPEAT), count), 0);
    for (int back = threadIdx.x; back < longest; back += SAMPLER_THREADS) {
        if (is_breaker(draw.earlier(back))) longest = back;
    }
    longest = (int)first_of_block(longest);
    if (longest < allowed) return;

    auto find_penalties = [&](unsigned *penalties) {
        for (int offset = 1 + threadIdx.x; offset < count; offset += SAMPLER_THREADS) {
            int id = draw.earlier(offset - 1), length = 0;
            if (!chunk.holds(id, Op::num_valid) || draw.earlier(offset) < 0) continue;
            float penalty = of.dry_multiplier[slot];
            for (; length < longest && offset + length < count && penalty < MOST_PENALTY; length++) {
                if (int own = draw.earlier(length); own < 0 || own != draw.earlier(offset + length)) break;
                if (length >= allowed) penalty = smaller(penalty * of.dry_base[slot], MOST_PENALTY);
            }
            if (length >= allowed && !is_breaker(id)) atomicMax(penalties + id, __float_as_uint(penalty));
        }
    };
    change_by_tallies(draw, chunk, find_penalties, [](float x, unsigned bits) { return x - __uint_as_float(bits); });
}
