/* The passes over whole rows of logits. The grid's second axis shares a row out in chunks of `Op::chunk` ids.
 *
 * Two kinds of row are surveyed: the adjusted logits of each draw, for the dense path, and the raw logits of each pick,
 * for the shortlist and the log-probabilities. Along the grid's first axis the first kind comes first. */
#pragma once

#include "bands.cuh"
#include "repeats.cuh"

template <class Op>
struct Survey {
    static constexpr int CLASSES = divide_up(Op::vocab, Op::chunk) * Op::classes, SPANS = divide_up(Op::vocab, SPAN);
    static constexpr int VALID_SPANS = divide_up(Op::num_valid, SPAN);

    /* The first of each class. A chunk deals its ids out to its classes, so few ids are ahead of the kth of these. */
    Ranked classes[CLASSES];
    Ranked best, candidates[Op::candidates]; /* those that are no later than the kth class */
    int found;                               /* how many candidates there are. If they did not fit, the row stands in */
    float masses[SPANS], peaks[SPANS];       /* of each span */
    float above[SPANS];                      /* the masses above the dense path's first draw */
    float total;                             /* of the masses */
    int heavy[SPANS];

    static DEVICE Survey &of_draw(const Sampling &of, int draw) {
        static_assert(sizeof(Survey) <= Op::survey_bytes);
        return *(Survey *)(of.surveys + (Offset)draw * Op::survey_bytes);
    }
    static DEVICE Survey &of_pick(const Sampling &of, int pick) { return of_draw(of, of.room + pick); }

    DEVICE int count() const { return found <= Op::candidates ? found : Op::num_valid; }
    DEVICE auto items(const float *row) const {
        return
            [=, this, fits = found <= Op::candidates](int at) { return fits ? candidates[at] : ranked(row[at], at); };
    }
};

/* Whether the step has this row along the grid's first axis. */
template <class Op>
DEVICE bool is_surveyed(const Sampling &of, int index) {
    return index < of.room ? index / Op::positions < of.step->runs : index - of.room < of.step->picks;
}

template <class Op>
DEVICE void find_classes(const float *row, Chunk<Op> chunk, Survey<Op> &survey) {
    SHARED(Ranked, of_threads, SAMPLER_THREADS);
    Ranked first = LAST;
    chunk.each(
        Op::num_valid, [&](int id) { return row[id]; },
        [&](int id, float x) { first = earlier(first, ranked(x, id)); });
    of_threads[threadIdx.x] = first;
    __syncthreads();
    if (threadIdx.x < Op::classes) {
        for (int other = threadIdx.x; other < SAMPLER_THREADS; other += Op::classes) {
            first = earlier(first, of_threads[other]);
        }
        survey.classes[chunk.number * Op::classes + threadIdx.x] = first;
    }
    if (threadIdx.x == 0 && chunk.number == 0) survey.found = 0;
    __syncthreads();
}

/* A run's settled tokens, in so far as they lie in this chunk. */
template <class Op>
DEVICE void record_tokens(const Draw<Op> &first, Chunk<Op> chunk) {
    const Sampling &of = first.of;
    if (of.reset[first.run.slot]) chunk.zero(first.history(), Op::vocab);
    for (int at = threadIdx.x; at < first.settled; at += SAMPLER_THREADS) {
        int id = of.step->id(first.run.first_row + at, first.run.slot, of.latest);
        if (chunk.number == 0 && first.settled - at <= Op::remembered) first.in_ring(first.run.start + at) = id;
        if (!chunk.holds(id, Op::vocab)) continue;
        atomicOr(first.history() + id, 1u);
        if (first.run.start + at >= of.prompt_length[first.run.slot]) atomicAdd(first.history() + id, 2u);
    }
    __syncthreads();
}

template <class Op>
DEVICE void adjust_chunk(const Draw<Op> &draw, Chunk<Op> chunk) {
    const float *logits = draw.logits();
    float *out = draw.adjusted_logits();
    Penalties penalties = draw.penalties();
    const unsigned *mask = draw.mask(), *history = draw.history();
    struct Loaded {
        float logit;
        unsigned seen, allowed;
    };
    auto load = [&](int id) { return Loaded{logits[id], history[id], mask ? mask[id / 32] : ~0u}; };
    chunk.each(Op::num_valid, load, [&](int id, Loaded own) {
        out[id] = own.allowed >> id % 32 & 1 ? penalties(own.logit, draw.with_drafts(own.seen, id)) : -INFINITE;
    });
    __syncthreads();
    for (int at = threadIdx.x; at < draw.of.step->biases; at += SAMPLER_THREADS) {
        if (int id = draw.bias_id(at); chunk.holds(id, Op::num_valid)) out[id] = draw.adjusted(logits[id], id);
    }
    __syncthreads();
    for (int at = threadIdx.x; at < draw.stops(); at += SAMPLER_THREADS) {
        if (int id = draw.stop_id(at); chunk.holds(id, Op::num_valid)) out[id] = -INFINITE;
    }
    __syncthreads();
    if (draw.window() > 0) penalise_window(draw, chunk);
    if (draw.has_dry()) subtract_dry(draw, chunk);
}

/* The first pass. The blocks of a run's first draw also do its others, since all of them need its history.
 * If a built-in processor needs a whole row at once, the first block does every chunk. */
template <class Op>
DEVICE void survey_rows(Sampling of) {
    int index = blockIdx.x, pick = index - of.room;
    if (!wait_if(is_surveyed<Op>(of, index) && (pick >= 0 || index % Op::positions == 0))) return;
    int own = blockIdx.y;
    if (pick >= 0) return find_classes<Op>(of.logits + (Offset)pick * Op::vocab, {own}, Survey<Op>::of_pick(of, pick));

    bool is_whole = Draw<Op>(of, index).has_bands();
    if (is_whole && own) return;
    int after = is_whole ? gridDim.y : own + 1;
    for (int chunk = own; chunk < after; chunk++) record_tokens<Op>({of, index}, {chunk});
    for (int end = index + Op::positions; index < end; index++) {
        Draw<Op> draw(of, index);
        if (!draw.happens()) return;
        for (int chunk = own; chunk < after; chunk++) adjust_chunk(draw, {chunk});
        if (is_whole) cut_bands(draw);
        for (int chunk = own; chunk < after; chunk++) {
            find_classes<Op>(draw.adjusted_logits(), {chunk}, Survey<Op>::of_draw(of, index));
        }
    }
}

/* A group of lanes weighs one span, as `weigh_blocks` in isa/loops_logits.h. It may also note the span's peak. */
DEVICE void weigh_span(const float *row, int count, int span, Weighing by, float *masses, float *peaks = nullptr) {
    float values[SPAN / GROUP], mass = 0, peak = -INFINITE;
    UNROLL for (int each = 0; each < SPAN / GROUP; each++) {
        int id = span * SPAN + each * GROUP + threadIdx.x % GROUP;
        values[each] = id < count ? row[id] : -INFINITE;
    }
    UNROLL for (int each = 0; each < SPAN / GROUP; each++) {
        mass += by(values[each]), peak = fmaxf(peak, values[each]);
    }
    mass = sum_of_group(mass);
    if (peaks) peak = largest_of_group(peak);
    if (threadIdx.x % GROUP == 0) masses[span] = mass;
    if (threadIdx.x % GROUP == 0 && peaks) peaks[span] = peak;
}

template <class Op>
DEVICE void weigh_chunk(const float *row, int count, Weighing by, float *masses, float *peaks = nullptr) {
    int first = blockIdx.y * (Op::chunk / SPAN), end = min(first + Op::chunk / SPAN, divide_up(count, SPAN));
    for (int span = first + threadIdx.x / GROUP; span < end; span += SAMPLER_THREADS / GROUP) {
        weigh_span(row, count, span, by, masses, peaks);
    }
}

/* The second pass: the candidates for a row's first k, and the masses of its spans, where either may be needed. */
template <class Op>
DEVICE void gather_candidates(Sampling of) {
    int index = blockIdx.x, pick = index - of.room, k = SHORTLIST, weighed = 0; /* how many ids */
    if (!wait_if(is_surveyed<Op>(of, index))) return;
    const float *row = of.logits + (Offset)max(pick, 0) * Op::vocab;
    float temperature = 1;
    if (pick >= 0) {
        if (of.step->targets_at || of.logprobs[of.step->run_of_pick(pick).slot]) weighed = Op::vocab;
    } else {
        Draw<Op> draw(of, index);
        if (!draw.happens()) return;
        Filters filters = draw.filters();
        row = draw.adjusted_logits(), temperature = filters.temperature;
        k = filters.greedy || filters.top_k == OFF ? 0 : filters.top_k, weighed = filters.greedy ? 0 : Op::num_valid;
    }
    Survey<Op> &survey = Survey<Op>::of_draw(of, index);
    Ranked best = LAST;
    for (int at = threadIdx.x; at < survey.CLASSES; at += SAMPLER_THREADS) best = earlier(best, survey.classes[at]);
    best = first_of_block(best);
    if (threadIdx.x == 0 && blockIdx.y == 0) survey.best = best;
    weigh_chunk<Op>(row, weighed, {value_of(best), temperature, -INFINITE}, survey.masses, survey.peaks);
    if (!k) return;
    Ranked bound = bound_of_first(k, survey.CLASSES, [&](int at) { return survey.classes[at]; }, ranking_space());
    Chunk<Op>{(int)blockIdx.y}.each(
        Op::num_valid, [&](int id) { return row[id]; },
        [&](int id, float x) {
            if (ranked(x, id) > bound) return;
            if (int place = atomicAdd(&survey.found, 1); place < Op::candidates) {
                survey.candidates[place] = ranked(x, id);
            }
        });
}
