/* Each query's weighted sum of the values, a segment at a time, as in chain/weighing.c.
 *
 * A block has a thread for each position of a segment. It takes up to eight queries of one key head: `Op::members`
 * heads of `Op::tile` tokens. The blocks along the grid's second axis share out the segments. Each segment's result is
 * then kept by itself, and the last block to arrive merges them all in order. */
#pragma once

#include "caches.cuh"

/* Of one query, over some segments: some of the weighted values, before they are divided by `sum`. */
template <int COUNT>
struct Partial {
    float peak, sum, values[COUNT];

    /* One with no sum is empty. There is no branch, or the loads of `more` would be put off until after it. */
    DEVICE void merge(const Partial &more) {
        float highest = larger(peak, more.peak);
        float kept = weight_below(0, peak - highest), taken = weight_below(0, more.peak - highest);
        auto merged = [&](float own, float other, float both) { return more.sum == 0 ? own : sum == 0 ? other : both; };
        UNROLL for (int at = 0; at < COUNT; at++) {
            values[at] = merged(values[at], more.values[at], fmaf(more.values[at], taken, values[at] * kept));
        }
        peak = merged(peak, more.peak, highest);
        sum = merged(sum, more.sum, sum * kept + more.sum * taken);
    }

    DEVICE float factor(const float *sink) const {
        if (sum == 0) return NOT_A_NUMBER;
        if (!sink) return 1 / sum;
        float highest = larger(peak, *sink), own = weight_below(highest, peak);
        return own / (sum * own + weight_below(highest, *sink));
    }
};

template <class Op>
struct Queries {
    static constexpr int COUNT = Op::members * Op::tile, SHARING = Op::heads / Op::kv_heads;
    static constexpr int BLOCKS_A_HEAD = divide_up(SHARING, Op::members);
    /* For the values, `Op::across` threads take the components of a query. Each has WIDE of them, for DEEP queries. */
    static constexpr int WIDE = divide_up(Op::size, Op::across), TURNS = SEGMENT / Op::across;
    static constexpr int DEEP = divide_up(COUNT, TURNS);
    using Result = Partial<WIDE>;

    Run run;
    int first_row, tokens, kv_head, first_member;
    const float *remaining;

    /* Only a tile's first row has any tokens. */
    DEVICE Queries(const Step &step, const float *of_tile) : remaining(of_tile) {
        first_row = blockIdx.x / (Op::kv_heads * BLOCKS_A_HEAD);
        kv_head = blockIdx.x / BLOCKS_A_HEAD % Op::kv_heads, first_member = blockIdx.x % BLOCKS_A_HEAD * Op::members;
        run = step.run_of_row(min(first_row, step.tokens - 1));
        int before = first_row - run.first_row;
        tokens = before % Op::tile ? 0 : min(Op::tile, run.count - before);
    }

    /* A query that does not exist repeats one that does, and is not written. */
    DEVICE bool exists(int query) const {
        return query / Op::members < tokens && first_member + query % Op::members < SHARING;
    }
    DEVICE Offset row(int query) const { return first_row + min(query / Op::members, min(tokens, Op::tile) - 1); }
    DEVICE int head(int query) const {
        return kv_head * SHARING + min(first_member + query % Op::members, SHARING - 1);
    }
    DEVICE int position(int query) const { return run.start + (int)row(query) - run.first_row; }

    DEVICE int end(int query) const {
        if constexpr (!Op::sees_ahead) return position(query) + 1;
        else if (tokens <= 0) return position(query) + 1;
        else return min(position(query) + max(1, (int)remaining[row(query)]), run.start + run.count);
    }

    DEVICE int first_seen(int query) const {
        if constexpr (Op::window == 0) return 0;
        else return Op::chunked ? position(query) / Op::window * Op::window : max(0, position(query) + 1 - Op::window);
    }

    static DEVICE int own_query(int deep) { return min((int)threadIdx.x / Op::across + deep * TURNS, COUNT - 1); }
    static DEVICE int own_component(int wide) {
        return min((int)threadIdx.x % Op::across + wide * Op::across, Op::size - 1);
    }
    static DEVICE bool owns(int deep, int wide) {
        return (int)threadIdx.x / Op::across + deep * TURNS < COUNT &&
               (int)threadIdx.x % Op::across + wide * Op::across < Op::size;
    }
};

/* Prefetch the keys and the values that the queries see in a segment. */
template <class Op>
DEVICE void ask_for_segment(const Attention &of, const Queries<Op> &queries, int index) {
    constexpr int ITEMS = LINE / sizeof(typename Op::Item);
    Segment<Op> segment(of, queries.run.slot, queries.kv_head, index);
    int place = threadIdx.x, lane = place % GROUP;
    if (index * SEGMENT + place - lane >= queries.end(Queries<Op>::COUNT - 1)) return;
    for (int at = lane * ITEMS; at < GROUP * Op::size; at += GROUP * ITEMS) prefetch(segment.key(place - lane) + at);
    for (int at = 0; at < Op::size; at += ITEMS) prefetch(segment.value(place) + at);
}

/* Each thread scores its position for every query. */
template <class Op>
DEVICE void score_keys(const Segment<Op> &segment, const float *components, float *weights) {
    constexpr int COUNT = Queries<Op>::COUNT;
    int place = threadIdx.x;
    const typename Op::Item *key = segment.key(place);
    float scores[COUNT] = {};
    UNROLL_BY(32) for (int at = 0; at < Op::size; at++) {
        float component = widened(key[at * GROUP]);
        UNROLL for (int query = 0; query < COUNT; query++) {
            scores[query] = fmaf(components[query * Op::size + at], component, scores[query]);
        }
    }
    UNROLL for (int query = 0; query < COUNT; query++) {
        float score =
            (Segment<Op>::HAS_SCALES ? scores[query] * segment.key_scales()[place] : scores[query]) * Op::scale;
        if constexpr (Op::softcap != 0) {
            score = (1.f - 2.f / (exponential(score * (2 / Op::softcap)) + 1.f)) * Op::softcap;
        }
        weights[query * SEGMENT + place] = score;
    }
}

/* A group of lanes turns the scores from `first` to `end` into weights. Returns their peak and their sum. */
template <class Op>
DEVICE float2 soften(const Segment<Op> &segment, float *weights, int first, int end) {
    int lane = threadIdx.x % GROUP;
    float peak = -INFINITE, sum = 0;
    UNROLL for (int place = lane; place < lane + SEGMENT; place += GROUP) {
        if (first <= place && place < end) peak = fmaxf(peak, weights[place]);
    }
    peak = largest_of_group(peak);
    UNROLL for (int place = lane; place < lane + SEGMENT; place += GROUP) {
        if (place < first || place >= end) continue;
        float weight = exponential(weights[place] - peak);
        sum += weight;
        weights[place] = Segment<Op>::HAS_SCALES ? weight * segment.value_scales()[place] : weight;
    }
    return {peak, sum_of_group(sum)};
}

/* No query may touch a value that it does not see, since a weight of 0 would not hide a NaN. */
template <class Op, class Own = Queries<Op>>
DEVICE void attend_segment(const Attention &of, const Own &queries, int index, const float *components,
                           typename Own::Result (&results)[Own::DEEP]) {
    SHARED(float, weights, Own::COUNT * SEGMENT);
    SHARED(float2, softened, Own::COUNT);
    Segment<Op> segment(of, queries.run.slot, queries.kv_head, index);
    auto first_of = [&](int query) { return min(max(queries.first_seen(query) - index * SEGMENT, 0), SEGMENT); };
    auto end_of = [&](int query) { return min(max(queries.end(query) - index * SEGMENT, 0), SEGMENT); };
    int thread = threadIdx.x, first = first_of(0), end = end_of(Own::COUNT - 1);

    __syncthreads();
    if (first <= thread && thread < end) score_keys<Op>(segment, components, weights);
    __syncthreads();
    if (int query = thread / GROUP; query < Own::COUNT) {
        float2 found = soften<Op>(segment, weights + query * SEGMENT, first_of(query), end_of(query));
        if (thread % GROUP == 0) softened[query] = found;
    }
    __syncthreads();

    int firsts[Own::DEEP], ends[Own::DEEP];
    UNROLL for (int deep = 0; deep < Own::DEEP; deep++) {
        int query = Own::own_query(deep);
        results[deep] = {softened[query].x, softened[query].y, {}};
        firsts[deep] = first_of(query), ends[deep] = end_of(query);
    }
    if (!Own::owns(0, 0)) return;
    auto load = [&](int place) {
        Pack<typename Op::Item, Own::WIDE> loaded;
        UNROLL for (int wide = 0; wide < Own::WIDE; wide++) {
            loaded.items[wide] = segment.value(place)[Own::own_component(wide)];
        }
        return loaded;
    };
    in_batches<most(2, 16 / Own::WIDE)>(first, end, 1, load, [&](int place, auto loaded) {
        UNROLL for (int deep = 0; deep < Own::DEEP; deep++) {
            if (Op::tile > 1 && (place < firsts[deep] || place >= ends[deep])) continue;
            float weight = weights[Own::own_query(deep) * SEGMENT + place], *totals = results[deep].values;
            UNROLL for (int wide = 0; wide < Own::WIDE; wide++) {
                totals[wide] = fmaf(weight, widened(loaded.items[wide]), totals[wide]);
            }
        }
    });
}

/* Whether this block is the last of `count` to get here. If so, it can read what the others wrote before. */
DEVICE bool arrives_last(int *arrivals, int count) {
    SHARED(bool, is_last, 1);
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        *is_last = atomicAdd(arrivals, 1) == count - 1;
        if (*is_last) *arrivals = 0;
        __threadfence();
    }
    __syncthreads();
    return *is_last;
}

template <class Op>
DEVICE void attend(Attention of) {
    using Own = Queries<Op>;
    using Result = typename Own::Result;
    SHARED(float, components, Own::COUNT * Op::size);
    Own queries(*of.step, of.remaining);
    int first = queries.first_seen(0) / SEGMENT, group = threadIdx.x / GROUP, split = blockIdx.y, splits = gridDim.y;
    int count = divide_up(queries.end(Own::COUNT - 1), SEGMENT) - first;
    bool has_work = queries.tokens > 0 && split < count;
    if (has_work) ask_for_segment(of, queries, first + split);
    if (!wait_if(has_work)) return;

    if (group < Own::COUNT) {
        const float *x = of.query + queries.row(group) * Op::query_width + queries.head(group) * Op::size;
        Head<Op> query(x, of.query_norm, Op::query_epsilon, angles_of<Op>(of, queries.row(group)));
        for (int at = threadIdx.x % GROUP; at < Op::size; at += GROUP) components[group * Op::size + at] = query[at];
    }
    /* If every run is one token, and one block has all the queries of a key head, only that block reads the new key. */
    if constexpr (Op::writes) {
        bool has_the_last = (count - 1) % splits == split;
        if (has_the_last && group == 7) write_head<Op, true>(of, queries.run, queries.first_row, queries.kv_head);
        if (has_the_last && group == 5) write_head<Op, false>(of, queries.run, queries.first_row, queries.kv_head);
    }

    bool is_split = splits > 1 && count > 1;
    auto kept_at = [&](int index, int deep) { /* a peak, a sum and the values */
                                              Offset first_query = ((Offset)blockIdx.x * of.room + index) * Own::COUNT;
                                              return of.partials +
                                                     (first_query + Own::own_query(deep)) * (2 + Op::size);
    };
    Result wholes[Own::DEEP] = {}, results[Own::DEEP];
    UNROLL_BY(1) for (int index = split; index < count; index += splits) {
        if (index + splits < count) ask_for_segment(of, queries, first + index + splits);
        attend_segment<Op>(of, queries, first + index, components, results);
        UNROLL for (int deep = 0; deep < Own::DEEP; deep++) {
            if (!is_split) wholes[deep].merge(results[deep]);
            if (!is_split || !Own::owns(deep, 0)) continue;
            float *kept = kept_at(index, deep);
            if (Own::own_component(0) == 0) kept[0] = results[deep].peak, kept[1] = results[deep].sum;
            UNROLL for (int wide = 0; wide < Own::WIDE; wide++) {
                if (Own::owns(deep, wide)) kept[2 + Own::own_component(wide)] = results[deep].values[wide];
            }
        }
    }
    if (is_split && !arrives_last(of.arrivals + blockIdx.x, min(splits, count))) return;
    auto load = [&](int index) {
        Pack<Result, Own::DEEP> more;
        UNROLL for (int deep = 0; deep < Own::DEEP; deep++) {
            const float *kept = kept_at(index, deep);
            more.items[deep].peak = __ldcg(kept), more.items[deep].sum = __ldcg(kept + 1);
            UNROLL for (int wide = 0; wide < Own::WIDE; wide++) {
                more.items[deep].values[wide] = __ldcg(kept + 2 + Own::own_component(wide));
            }
        }
        return more;
    };
    in_batches<most(1, least(4, 8 / (Own::DEEP * Own::WIDE)))>(
        0, is_split ? count : 0, 1, load, [&](int, const auto &more) {
            UNROLL for (int deep = 0; deep < Own::DEEP; deep++) wholes[deep].merge(more.items[deep]);
        });
    UNROLL for (int deep = 0; deep < Own::DEEP; deep++) {
        int query = Own::own_query(deep), head = queries.head(query);
        float factor = wholes[deep].factor(of.sinks ? of.sinks + head : nullptr);
        float *out = of.out + (queries.row(query) * Op::heads + head) * Op::size;
        UNROLL for (int wide = 0; wide < Own::WIDE; wide++) {
            if (queries.exists(query) && Own::owns(deep, wide)) {
                out[Own::own_component(wide)] = wholes[deep].values[wide] * factor;
            }
        }
    }
}
