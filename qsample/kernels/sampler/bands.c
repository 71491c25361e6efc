/* nn/bands.py: filters over a whole row, each of which keeps a band of its logits.
 *
 * Weights are added as integers, whose sum is the same in any order, so that a GPU need not follow this file's. */
#include <math.h>
#include <stdlib.h>

#include "sampler.h"

enum { STRANDS = 256, COIN = (1 << 23) - 1 };
#define FAR 1e30f

static void keep_between(float *logits, int64_t count, float least, float most) {
    for (int64_t id = 0; id < count; id++) {
        logits[id] = ((logits[id] >= least) & (logits[id] <= most)) ? logits[id] : -INFINITY;
    }
}

/* The mean of the allowed logits less `centre`, or of the squares of those. Each strand adds its own ids in order. */
static inline double moment(const float *logits, int64_t count, double centre, bool is_squared) {
    double strands[STRANDS] = {0}, total = 0;
    int allowed = 0;
    for (int64_t start = 0; start < count; start += STRANDS) {
        for (int at = 0, end = (int)MIN(STRANDS, count - start); at < end; at++) {
            int is_allowed = logits[start + at] > MASKED; /* with no branch, the compiler uses vectors */
            float logit = float_of_bits(bits_of_float(logits[start + at]) & -(uint32_t)is_allowed);
            double term = (logit - centre) * is_allowed;
            strands[at] += is_squared ? term * term : term;
            allowed += is_allowed;
        }
    }
    for (int at = 0; at < STRANDS; at++) total += strands[at];
    return total / allowed;
}

void keep_near_peak(float *logits, int64_t count, float peak, float sigmas) {
    double deviation = sqrt(moment(logits, count, moment(logits, count, 0, false), true));
    double least = peak - sigmas * deviation;
    if (least > MASKED) keep_between(logits, count, (float)least, INFINITY);
}

/* The logits that are still kept, in any order. */
typedef struct {
    const Isa *isa;
    float *logits, *weights, *keys;
    int count;
} Kept;

static uint64_t mass_of(float weight) { return weight > 0 ? (uint64_t)(int64_t)(weight * 0x1p40f) : 0; }

static float largest(const Kept *kept) {
    float peak = -INFINITY;
    for (int at = 0; at < kept->count; at++) peak = MAX(kept->logits[at], peak);
    return peak;
}

/* Returns the total mass. */
static uint64_t weigh_kept(Kept *kept, float peak, float temperature) {
    uint64_t total = 0;
    kept->isa->weigh(kept->logits, kept->count, (Weighing){peak, temperature, -INFINITY}, kept->weights);
    for (int at = 0; at < kept->count; at++) total += mass_of(kept->weights[at]);
    return total;
}

static void keep_up_to(Kept *kept, float last_key) {
    int count = 0;
    for (int at = 0; at < kept->count; at++) {
        kept->logits[count] = kept->logits[at];
        count += !(kept->keys[at] > last_key);
    }
    kept->count = count;
}

/* The least of the keys up to which lies `share` of the `total` mass. It is found a byte at a time. */
static float edge(const Kept *kept, uint64_t total, float share) {
    uint64_t wanted = share > 0 ? (uint64_t)((double)total * share) : 0, known = 0;
    wanted = MAX(wanted, 1);
    for (int shift = 24; shift >= 0; shift -= 8) {
        uint64_t masses[256] = {0}, byte = 0;
        for (int at = 0; at < kept->count; at++) {
            uint64_t rest = (order_of(kept->keys[at]) ^ known) >> shift;
            if (rest < 256) masses[rest] += mass_of(kept->weights[at]);
        }
        while (byte < 255 && masses[byte] < wanted) wanted -= masses[byte++];
        known |= byte << shift;
    }
    return value_in_order((uint32_t)known);
}

static void keep_likely(Kept *kept, const Filters *by, float peak) {
    if (!(by->top_p < 1 || by->min_p > 0)) return;
    uint64_t total = weigh_kept(kept, peak, by->temperature);
    for (int at = 0; at < kept->count; at++) kept->keys[at] = -kept->logits[at];
    float last_key = by->top_p < 1 ? edge(kept, total, by->top_p) : -MASKED;
    float of_min_p = -peak;
    for (int at = 0; at < kept->count; at++) {
        if (!(kept->weights[at] < MIN(by->min_p, 1)) && !(kept->keys[at] > last_key)) {
            of_min_p = MAX(kept->keys[at], of_min_p);
        }
    }
    keep_up_to(kept, of_min_p);
}

static void keep_typical(Kept *kept, float peak, float temperature, float typical_p) {
    uint64_t total = weigh_kept(kept, peak, temperature), of_surprisals = 0;
    for (int at = 0; at < kept->count; at++) {
        kept->keys[at] = MIN((peak - kept->logits[at]) / temperature, FAR);
        of_surprisals += mass_of(kept->weights[at] * kept->keys[at]);
    }
    float entropy = total ? (float)((double)of_surprisals / (double)total) : 0;
    for (int at = 0; at < kept->count; at++) kept->keys[at] = fabsf(kept->keys[at] - entropy);
    keep_up_to(kept, edge(kept, total, typical_p));
}

/* The largest logit that XTC leaves. */
static float least_top_choice(Kept *kept, float threshold) {
    float least = largest(kept);
    float bar = threshold * (float)((double)weigh_kept(kept, least, 1) * 0x1p-40);
    for (int at = 0; at < kept->count; at++) {
        if (kept->weights[at] >= bar) least = MIN(kept->logits[at], least);
    }
    return least;
}

bool cut_bands(const Problem *problem, float *logits, float peak, float floor) {
    const BuiltIn *own = &problem->built_in;
    int64_t count = problem->num_valid;
    float *memory = malloc(3 * count * sizeof *memory);
    if (!memory) return false;
    Kept kept = {problem->isa, memory, memory + count, memory + 2 * count, 0};
    floor = MAX(floor, MASKED);
    kept.logits[0] = peak; /* at least that is kept, which GCC cannot see */
    for (int64_t id = 0; id < count; id++) {
        if (logits[id] > floor) kept.logits[kept.count++] = logits[id];
    }

    keep_likely(&kept, &own->filters, peak);
    if (own->typical_p < 1) keep_typical(&kept, peak, own->filters.temperature, own->typical_p);
    bool drops = own->xtc_probability > 0 && uniform(&problem->noise, COIN) <= own->xtc_probability;
    float most = drops ? least_top_choice(&kept, own->xtc_threshold) : largest(&kept), least = most;
    for (int at = 0; at < kept.count; at++) least = MIN(kept.logits[at], least);
    keep_between(logits, count, least, most);
    free(memory);
    return true;
}
