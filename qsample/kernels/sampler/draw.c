/* One position: the shortlist, its filters and its draw, as in nn/sampler.py and nn/filters.py. */
#include <math.h>
#include <string.h>

#include "sampler.h"

typedef struct {
    int count;
    float values[SHORTLIST], weights[SHORTLIST]; /* adjusted, in descending order */
    int32_t ids[SHORTLIST];
} Shortlist;

int status_at(float peak) { return !(peak < INFINITY) ? INVALID_LOGITS : peak <= MASKED ? ALL_MASKED : OK; }

void scale_to_one(float *weights, int64_t count) {
    double total = 0;
    for (int64_t at = 0; at < count; at++) total += weights[at];
    for (int64_t at = 0; at < count; at++) weights[at] /= (float)total;
}

/* Penalties move few of the entries, so each is inserted into its place. */
static void adjust_shortlist(const Problem *problem, const Ranked *best, Shortlist *list) {
    for (int index = 0; index < list->count; index++) {
        int32_t id = id_of(best[index]);
        float value = adjusted(&problem->penalties, value_of(best[index]), id);
        int place = index;
        for (; place > 0 && value > list->values[place - 1]; place--) {
            list->values[place] = list->values[place - 1];
            list->ids[place] = list->ids[place - 1];
        }
        list->values[place] = value;
        list->ids[place] = id;
    }
}

/* Whether no token that reaches at most `outside` could change what the filters keep. */
static bool is_certain(const Problem *problem, const Shortlist *list, float outside) {
    const Filters *by = &problem->filters;
    if (outside <= MASKED || (by->top_k <= list->count && list->values[by->top_k - 1] > outside)) return true;
    float weight;
    problem->isa->weigh(&outside, 1, (Weighing){list->values[0], by->temperature, -INFINITY}, &weight);
    return by->top_p > 1 && weight < by->min_p;
}

/* `count` and the entries after it that tie with the last of them. */
static int with_ties(const Shortlist *list, int count) {
    while (count < list->count && list->values[count] == list->values[count - 1]) count++;
    return count;
}

/* Weigh the entries, and leave only those that the filters keep. */
static void cut(const Problem *problem, Shortlist *list) {
    const Filters *by = &problem->filters;
    list->count = with_ties(list, MIN(by->top_k, list->count));
    problem->isa->weigh(list->values, list->count, (Weighing){list->values[0], by->temperature, -INFINITY},
                        list->weights);
    double total = 0, before = list->weights[0];
    for (int index = 0; index < list->count; index++) total += list->weights[index];
    int kept = 1;
    while (kept < list->count && (float)before < by->top_p * (float)total && list->weights[kept] >= by->min_p) {
        before += list->weights[kept++];
    }
    list->count = with_ties(list, kept);
}

static void draw_from_shortlist(const Problem *problem, Shortlist *list, const Outputs *outputs) {
    cut(problem, list);
    if (problem->filters.greedy) {
        for (int index = 1; index < list->count; index++) list->ids[0] = MIN(list->ids[0], list->ids[index]);
        list->count = 1;
    }
    *outputs->token = list->ids[race(&problem->noise, list->weights, list->ids, 0, list->count)];
    if (!outputs->probs) return;
    scale_to_one(list->weights, list->count);
    for (int index = 0; index < list->count; index++) outputs->probs[list->ids[index]] = list->weights[index];
}

float log_normaliser(const Isa *isa, const float *logits, int64_t count, float peak) {
    return logarithm(total_weight(isa, logits, count, (Weighing){peak, 1, -INFINITY})) + peak;
}

static void write_logprobs(const Problem *problem, const Ranked *best, int count, const Outputs *outputs) {
    float normaliser = log_normaliser(problem->isa, problem->raw, problem->vocab, value_of(best[0]));
    *outputs->token_logprob = problem->raw[*outputs->token] - normaliser;
    for (int index = 0; index < TOP_LOGPROBS; index++) {
        outputs->top_logprobs[index] = index < count ? value_of(best[index]) - normaliser : -INFINITY;
    }
}

static bool find_best(const Problem *problem, const float *logits, int count, Ranked *best) {
    return find_top(problem->isa, logits, problem->num_valid, count, best) && value_of(best[0]) < INFINITY;
}

static int draw_from(const Problem *problem, const Ranked *best, int count, const Outputs *outputs) {
    if (problem->built_in.is_on) return draw_densely(problem, value_of(best[0]), outputs);
    Shortlist list;
    list.count = count;
    adjust_shortlist(problem, best, &list);
    bool is_whole = count == problem->num_valid;
    float outside = is_whole ? -INFINITY : ceiling(&problem->penalties, value_of(best[count - 1]), problem->generated);
    if (!is_certain(problem, &list, outside)) return draw_densely(problem, value_of(best[0]), outputs);
    int status = status_at(list.values[0]);
    if (status == OK) draw_from_shortlist(problem, &list, outputs);
    return status;
}

int draw(const Problem *problem, const Outputs *outputs) {
    Ranked best[2 * TOP_ROOM(SHORTLIST)], of_raw[TOP_LOGPROBS];
    int count = (int)MIN(SHORTLIST, problem->num_valid), reported = MIN(TOP_LOGPROBS, count);
    bool is_processed = problem->logits != problem->raw;
    if (!find_best(problem, problem->raw, is_processed || problem->built_in.is_on ? reported : count, best)) {
        return INVALID_LOGITS;
    }
    memcpy(of_raw, best, reported * sizeof *best);
    for (int index = 0; index < TOP_LOGPROBS; index++) {
        outputs->top_ids[index] = index < count ? id_of(best[index]) : -1;
    }
    if (is_processed && !find_best(problem, problem->logits, count, best)) return INVALID_LOGITS;

    int status = draw_from(problem, best, count, outputs);
    if (status == OK && outputs->token_logprob) write_logprobs(problem, of_raw, reported, outputs);
    return status;
}
