/* Head norms, rotary embedding and the write to the pages, which are laid out as in chain/caches.h. */
#pragma once

#include "rounding.cuh"
#include "step.cuh"

constexpr int SEGMENT = 128;

struct Entry {
    int page, earlier_page, split;
};

struct Attention {
    const Step *step;
    const float *query, *query_norm, *key, *key_norm, *value, *value_norm, *angles, *sinks;
    char *pages; /* from this layer's first block on */
    const Entry *table;
    int segments; /* of each slot in the table */
    float *partials;
    int room;      /* for segments, in each block's partials */
    int *arrivals; /* for each block along the grid's first axis. They are 0 between launches */
    const float *remaining; /* from the host: each token sees so many positions from its own on, if that is several */
    float *out;
};

/* One key head's part of a segment. */
template <class Op>
struct Segment {
    using Item = typename Op::Item;
    static constexpr bool HAS_SCALES = sizeof(Item) == 1;
    static constexpr int PADDED = divide_up(Op::size, GROUP) * GROUP;
    static constexpr int BLOCK_BYTES = SEGMENT * ((Op::size + PADDED) * sizeof(Item) + HAS_SCALES * 2 * sizeof(float));
    Item *own, *earlier;
    int split;

    DEVICE Segment(const Attention &of, int slot, int head, int index) {
        Entry entry = of.table[(Offset)slot * of.segments + index];
        auto block_in = [&](Offset page) { return (Item *)(of.pages + (page * Op::page_blocks + head) * BLOCK_BYTES); };
        own = block_in(entry.page), earlier = entry.split ? block_in(entry.earlier_page) : own, split = entry.split;
    }

    DEVICE Item *holding(int place) const { return place < split ? earlier : own; }
    /* A key's components are GROUP apart. */
    DEVICE Item *key(int place) const { return holding(place) + place / GROUP * GROUP * Op::size + place % GROUP; }
    DEVICE Item *value(int place) const { return holding(place) + SEGMENT * Op::size + place * PADDED; }
    DEVICE float *key_scales() const { return (float *)(own + SEGMENT * (Op::size + PADDED)); }
    DEVICE float *value_scales() const { return key_scales() + SEGMENT; }
};

/* A head's components, normed and rotated. A group of lanes makes it together. */
template <class Op>
struct Head {
    const float *x, *norm, *angles;
    float factor;

    DEVICE Head(const float *given, const float *weight, float epsilon, const float *turns)
        : x(given), norm(weight), angles(turns), factor(1) {
        if (norm) factor = norm_factor<Op::size>([&](int at) { return x[at]; }, epsilon);
    }

    DEVICE float normed(int at) const { return norm ? x[at] * factor * norm[at] : x[at]; }

    DEVICE float operator[](int at) const {
        if (!angles || at >= 2 * Op::pairs) return normed(at);
        if (at < Op::pairs) return normed(at) * angles[at] - normed(at + Op::pairs) * angles[Op::pairs + at];
        return normed(at) * angles[at - Op::pairs] + normed(at - Op::pairs) * angles[at];
    }
};

template <class Op>
DEVICE const float *angles_of(const Attention &of, Offset row) {
    return Op::pairs ? of.angles + row * Op::angles_width : nullptr;
}

DEVICE void store(float *to, float value, const Rounding &) { *to = value; }
DEVICE void store(Int8 *to, float value, const Rounding &rounding) { *to = (Int8)rounding.byte_of(value); }
/* What is too large becomes NaN, so that it cannot go unseen. */
DEVICE void store(Float16 *to, float value, const Rounding &) {
    to->bits = float16_of_float(fabsf(value) > 65504 ? NOT_A_NUMBER : value);
}

/* A group of lanes writes one token's key, or its value, for one head. */
template <class Op, bool IS_KEY>
DEVICE void write_head(const Attention &of, Run run, Offset row, int head) {
    int position = run.start + (int)row - run.first_row, place = position % SEGMENT, lane = threadIdx.x % GROUP;
    const float *x = (IS_KEY ? of.key + row * Op::key_width : of.value + row * Op::value_width) + head * Op::size;
    Head<Op> components(x, IS_KEY ? of.key_norm : of.value_norm, IS_KEY ? Op::key_epsilon : Op::value_epsilon,
                        IS_KEY ? angles_of<Op>(of, row) : nullptr);
    Segment<Op> segment(of, run.slot, head, position / SEGMENT);
    constexpr int EACH = divide_up(Op::size, GROUP);
    float values[EACH];
    unsigned size = 0;
    UNROLL for (int each = 0; each < EACH; each++) {
        values[each] = lane + each * GROUP < Op::size ? components[lane + each * GROUP] : 0;
        size = max(size, Rounding::size_of(values[each]));
    }
    Rounding rounding(Segment<Op>::HAS_SCALES ? largest_of_lanes<GROUP>(size) : 0);
    UNROLL for (int each = 0; each < EACH; each++) {
        int at = lane + each * GROUP;
        if (at < Op::size) {
            store(IS_KEY ? segment.key(place) + at * GROUP : segment.value(place) + at, values[each], rounding);
        }
    }
    if (Segment<Op>::HAS_SCALES && lane == 0) {
        (IS_KEY ? segment.key_scales() : segment.value_scales())[place] = rounding.scale;
    }
}

/* A block for each token. The first half of its threads take the keys, and the second the values. */
template <class Op>
DEVICE void write_caches(Attention of) {
    int row = blockIdx.x, half = blockDim.x / 2;
    Run run = of.step->run_of_row(min(row, of.step->tokens - 1));
    if (!wait_if(row < of.step->tokens)) return;
    for (int head = threadIdx.x % half / GROUP; head < Op::kv_heads; head += half / GROUP) {
        if ((int)threadIdx.x < half) write_head<Op, true>(of, run, row, head);
        else write_head<Op, false>(of, run, row, head);
    }
}
