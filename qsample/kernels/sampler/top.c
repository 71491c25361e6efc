/* The largest values of a row, in one read of it and a second look at the blocks that hold them. */
#include <math.h>

#include "sampler.h"

enum { MAX_BLOCKS = 2048 };

Ranked ranked(float value, int32_t id) { return (Ranked)~order_of(value) << 32 | (uint32_t)id; }

/* A merge sort, whose choices need no branch. */
void sort_ranked(Ranked *items, Ranked *spare, int count) {
    Ranked *from = items, *to = spare;
    for (int run = 1; run < count; run *= 2) {
        for (int start = 0; start < count; start += 2 * run) {
            int a = start, middle = MIN(start + run, count), b = middle, end = MIN(middle + run, count), at = start;
            while (a < middle && b < end) {
                bool takes_a = from[a] <= from[b];
                to[at++] = MIN(from[a], from[b]);
                a += takes_a;
                b += !takes_a;
            }
            while (a < middle) to[at++] = from[a++];
            while (b < end) to[at++] = from[b++];
        }
        Ranked *sorted = to;
        to = from;
        from = sorted;
    }
    if (from != items) memcpy(items, from, count * sizeof *items);
}

/* A value that at least k of the classes' maxima reach, and so k of the row. Few more do. */
static float lower_bound(const Isa *isa, const float *maxima, int k) {
    uint32_t low = order_of(-INFINITY), high = order_of(INFINITY);
    while (k <= CLASSES && low < high) {
        uint32_t middle = high - (high - low) / 2;
        int count = isa->count_at_least(maxima, CLASSES, value_in_order(middle));
        if (count == k) return value_in_order(middle);
        if (count > k) low = middle;
        else high = middle - 1;
    }
    return value_in_order(low);
}

/* The values so far that may be among the k largest. */
typedef struct {
    Ranked *best;
    int k, count;
    float least; /* that another must reach */
} Candidates;

static void add_from(const Isa *isa, const float *x, int64_t next, int64_t end, Candidates *found) {
    int32_t ids[TOP_ROOM(SHORTLIST)];
    for (int k = found->k; next < end;) {
        if (found->count > 2 * k) { /* ties, or a large k. From here on a value must beat those that are kept */
            sort_ranked(found->best, found->best + TOP_ROOM(k), found->count);
            float last = value_of(found->best[k - 1]);
            found->count = k;
            found->least = last == INFINITY ? NAN : nextafterf(last, INFINITY);
        }
        int added = isa->collect(x, end, &next, found->least, ids, MIN(LENGTH(ids), TOP_ROOM(k) - found->count));
        for (int index = 0; index < added; index++) found->best[found->count++] = ranked(x[ids[index]], ids[index]);
    }
}

bool find_top(const Isa *isa, const float *x, int64_t count, int k, Ranked *best) {
    _Alignas(LINE) float of_blocks[MAX_BLOCKS], of_classes[CLASSES];
    int32_t blocks[MAX_BLOCKS + COLLECTED_AT_ONCE];
    int64_t width = round_up(divide_up(count, MAX_BLOCKS), 2 * COLLECTED_AT_ONCE), next = 0;
    if (!isa->survey(x, count, (int)width, of_blocks, of_classes)) return false;

    Candidates found = {best, k, 0, lower_bound(isa, of_classes, k)};
    int reaching = isa->collect(of_blocks, divide_up(count, width), &next, found.least, blocks, LENGTH(blocks));
    for (int index = 0; index < reaching; index++) {
        add_from(isa, x, blocks[index] * width, MIN((blocks[index] + 1) * width, count), &found);
    }
    sort_ranked(best, best + TOP_ROOM(k), found.count);
    return true;
}
