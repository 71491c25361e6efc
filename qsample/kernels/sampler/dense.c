/* nn/dense.py and nn/probs.py: an exact draw over the whole vocabulary. */
#include <math.h>
#include <stdlib.h>

#include "sampler.h"

enum { WIDTH = 256, FIRST_NOISE_ID = 1 << 23, BLOCKS_AT_ONCE = 256 };

/* The adjusted logits. `by.floor` is below those that top-k keeps. */
typedef struct {
    const float *logits;
    int64_t count;
    Weighing by;
} Row;

static float sum_of(const float *masses, int64_t count) {
    double total = 0;
    for (int64_t at = 0; at < count; at++) total += masses[at];
    return (float)total;
}

float total_weight(const Isa *isa, const float *x, int64_t count, Weighing by) {
    double total = 0;
    for (int64_t start = 0; start < count; start += BLOCKS_AT_ONCE * WIDTH) {
        float masses[BLOCKS_AT_ONCE];
        int64_t length = MIN(BLOCKS_AT_ONCE * WIDTH, count - start);
        isa->weigh_blocks(x + start, length, by, WIDTH, masses);
        total += sum_of(masses, divide_up(length, WIDTH));
    }
    return (float)total;
}

/* Draw a block by its mass, then a token in it. If top-p or min-p rejects it, draw again from the larger tokens. */
static int32_t rejection_draw(const Problem *problem, Row row, float *masses) {
    const Isa *isa = problem->isa;
    const Filters *filters = &problem->filters;
    int blocks = (int)divide_up(row.count, WIDTH);
    isa->weigh_blocks(row.logits, row.count, row.by, WIDTH, masses);
    float limit = filters->top_p * sum_of(masses, blocks), weights[WIDTH];
    for (uint32_t ids = FIRST_NOISE_ID;; ids += blocks + WIDTH) {
        int32_t start = race(&problem->noise, masses, NULL, ids, blocks) * WIDTH;
        int length = (int)MIN(WIDTH, row.count - start);
        isa->weigh(row.logits + start, length, row.by, weights);
        int place = race(&problem->noise, weights, NULL, ids + blocks, length);
        bool is_rare = weights[place] < filters->min_p;
        /* Without a weight, which only senseless parameters bring about, the floor might not rise. */
        if (!(weights[place] > 0) || !(filters->top_p < 1 || is_rare)) return start + place;

        row.by.floor = row.logits[start + place];
        isa->weigh_blocks(row.logits, row.count, row.by, WIDTH, masses);
        float above = sum_of(masses, blocks);
        if (!(above > 0 && (above >= limit || is_rare))) return start + place;
    }
}

/* The nucleus is the logits above which lies less than top_p of the mass. Its edge is found by bisection. */
static void write_probs(const Problem *problem, Row row, float *probs) {
    const Filters *filters = &problem->filters;
    float limit = filters->top_p * total_weight(problem->isa, row.logits, row.count, row.by);
    uint32_t outside = order_of(row.by.floor), inside = order_of(row.by.peak);
    while (filters->top_p < 1 && outside + 1 < inside) {
        uint32_t middle = outside + (inside - outside) / 2;
        row.by.floor = value_in_order(middle);
        if (total_weight(problem->isa, row.logits, row.count, row.by) >= limit) outside = middle;
        else inside = middle;
    }
    row.by.floor = value_in_order(outside);
    problem->isa->weigh(row.logits, row.count, row.by, probs);
    for (int64_t id = 0; id < row.count; id++) probs[id] = probs[id] >= filters->min_p ? probs[id] : 0;
    scale_to_one(probs, row.count);
}

static float below(float logit) { return nextafterf(logit, -INFINITY); }

static int draw_with(const Problem *problem, Row row, Ranked *best, int k, float *masses, const Outputs *outputs) {
    if (k) {
        if (!find_top(problem->isa, row.logits, row.count, k, best)) return INVALID_LOGITS;
        row.by.peak = value_of(best[0]);
        if (problem->filters.top_k != OFF) row.by.floor = below(value_of(best[k - 1]));
    }
    int status = status_at(row.by.peak);
    if (status != OK) return status;
    if (problem->filters.greedy) {
        *outputs->token = id_of(best[0]);
        if (outputs->probs) outputs->probs[*outputs->token] = 1;
    } else {
        *outputs->token = rejection_draw(problem, row, masses);
        if (outputs->probs) write_probs(problem, row, outputs->probs);
    }
    return OK;
}

/* Write the logits after the built-in processors, and return the status. `best` has room for the top-k. */
static int apply_built_in(Problem *problem, Ranked *best, float *logits) {
    const BuiltIn *own = &problem->built_in;
    Penalties of_all = problem->penalties;
    if (own->last_n >= 0) of_all.repetition = 1, of_all.presence = of_all.frequency = 0;
    adjust_all(&of_all, problem->logits, problem->num_valid, logits);
    if (!penalise_repeats(problem, logits)) return NO_MEMORY;
    if (!(own->sigmas > 0 || own->cuts)) return OK;

    int k = own->cuts && own->filters.top_k != OFF ? own->filters.top_k : 1;
    if (!find_top(problem->isa, logits, problem->num_valid, k, best)) return INVALID_LOGITS;
    float peak = value_of(best[0]), floor = own->filters.top_k == k ? below(value_of(best[k - 1])) : -INFINITY;
    if (status_at(peak) != OK) return status_at(peak);
    if (own->sigmas > 0) keep_near_peak(logits, problem->num_valid, peak, own->sigmas);
    if (!own->cuts) return OK;
    Filters *rest = &problem->filters;
    *rest = (Filters){rest->greedy, rest->temperature, 2, 0, rest->greedy ? 1 : OFF};
    return cut_bands(problem, logits, peak, floor) ? OK : NO_MEMORY;
}

static int largest_needed(const Filters *filters, bool is_adjusted) {
    return filters->top_k != OFF ? filters->top_k : is_adjusted;
}

int draw_densely(const Problem *given, float raw_peak, const Outputs *outputs) {
    Problem own = *given, *problem = &own;
    Row row = {problem->logits, problem->num_valid, {raw_peak, problem->filters.temperature, -INFINITY}};
    bool has_built_in = problem->built_in.is_on;
    bool is_adjusted = has_built_in || changes_any(&problem->penalties, row.count);
    int most = largest_needed(has_built_in ? &problem->built_in.filters : &problem->filters, is_adjusted);
    int room = 2 * TOP_ROOM(most);
    int64_t blocks = divide_up(row.count, WIDTH);
    Ranked *best = malloc(room * sizeof *best + (blocks + (is_adjusted ? row.count : 0)) * sizeof(float));
    if (!best) return NO_MEMORY;
    float *masses = (float *)(best + room);
    int status = OK;
    if (has_built_in) status = apply_built_in(problem, best, masses + blocks);
    else if (is_adjusted) adjust_all(&problem->penalties, row.logits, row.count, masses + blocks);
    if (is_adjusted) row.logits = masses + blocks;
    if (status == OK) {
        status = draw_with(problem, row, best, largest_needed(&problem->filters, is_adjusted), masses, outputs);
    }
    free(best);
    return status;
}
