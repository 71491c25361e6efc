/* Passes over a row of logits. */
#pragma once

#define ALL_LANES ((1u << LANES) - 1)

static TARGET bool survey(const float *x, int64_t count, int width, float *of_blocks, float *of_classes) {
    unsigned numbers = ALL_LANES;
    for (int at = 0; at < CLASSES; at += LANES) store(of_classes + at, splat(-INFINITY));
    for (int64_t start = 0, block = 0; start < count; start += width, block++) {
        Floats largest[PARTS], of_block = splat(-INFINITY);
        UNROLLED(part, PARTS) largest[part] = splat(-INFINITY);
        int64_t at = start, end = MIN(start + width, count);
        for (; at + 2 * GROUP <= end; at += 2 * GROUP) {
            UNROLLED(part, PARTS) {
                Floats first = load(x + at + part * LANES), second = load(x + at + GROUP + part * LANES);
                numbers &= lanes_of_numbers(first, second);
                largest[part] = larger(larger(first, second), largest[part]);
            }
        }
        for (; at < end; at += LANES) {
            Floats value = load_some(x, at, end, -INFINITY);
            numbers &= lanes_of_numbers(value, value);
            largest[0] = larger(value, largest[0]);
        }
        UNROLLED(part, PARTS) {
            float *of_class = of_classes + block * GROUP % CLASSES + part * LANES;
            store(of_class, larger(largest[part], load(of_class)));
            of_block = larger(largest[part], of_block);
        }
        of_blocks[block] = largest_lane(of_block);
    }
    return numbers == ALL_LANES;
}

static TARGET int count_at_least(const float *x, int count, float least) {
    int found = 0;
    for (int at = 0; at < count; at += LANES) found += __builtin_popcount(lanes_at_least(load(x + at), splat(least)));
    return found;
}

INLINE int append_lanes(uint64_t lanes, int64_t first, int32_t *indices, int found) {
    for (; lanes; lanes &= lanes - 1) indices[found++] = (int32_t)(first + __builtin_ctzll(lanes));
    return found;
}

static TARGET int collect(const float *x, int64_t count, int64_t *next, float least, int32_t *indices, int room) {
    int found = 0;
    int64_t at = *next;
    for (; at + COLLECTED_AT_ONCE <= count && found + COLLECTED_AT_ONCE <= room; at += COLLECTED_AT_ONCE) {
        uint64_t lanes = 0;
        UNROLLED(v, COLLECTED_AT_ONCE / LANES) {
            lanes |= (uint64_t)lanes_at_least(load(x + at + v * LANES), splat(least)) << v * LANES;
        }
        found = append_lanes(lanes, at, indices, found);
    }
    if (found + COLLECTED_AT_ONCE <= room) {
        for (; at < count; at++) found = append_lanes(x[at] >= least, at, indices, found);
    }
    *next = at;
    return found;
}

INLINE Floats weight_of(Floats x, Weighing by) {
    return keep_if_above(exponential((x - by.peak) / by.temperature), x, splat(by.floor));
}

static TARGET void weigh(const float *x, int64_t count, Weighing by, float *out) {
    for (int64_t at = 0; at < count; at += LANES) {
        store_some(out, at, count, weight_of(load_some(x, at, count, -INFINITY), by));
    }
}

INLINE bool reaches(const float *x, int64_t start, int64_t end, float least) {
    for (int64_t at = start; at < end; at += GROUP) {
        unsigned lanes = 0;
        UNROLLED(part, PARTS) lanes |= lanes_at_least(load_some(x, at + part * LANES, end, -INFINITY), splat(least));
        if (lanes) return true;
    }
    return false;
}

static TARGET void weigh_blocks(const float *x, int64_t count, Weighing by, int width, float *totals) {
    for (int64_t start = 0; start < count; start += width) {
        Floats sums[PARTS] = {0};
        int64_t end = MIN(start + width, count);
        if (!reaches(x, start, end, by.floor)) end = start; /* as most blocks do not, after a top-k */
        for (int64_t at = start; at < end; at += GROUP) {
            UNROLLED(part, PARTS) sums[part] += weight_of(load_some(x, at + part * LANES, count, -INFINITY), by);
        }
        *totals++ = sum_of_group(sums);
    }
}
