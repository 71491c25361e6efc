/* nn/repeats.py: the built-in processors that read a slot's tokens in their order. */
#include <stdlib.h>

#include "sampler.h"

enum { MAX_REPEAT = 256 };
#define MOST_PENALTY 1e30f

/* Copy up to `most` of the latest tokens, the latest first, and return how many. */
static int copy_latest(const Past *past, int64_t most, int32_t *tokens) {
    int count = (int)MIN(most, remembered(past));
    for (int64_t back = 0, place = count ? past->position % past->length : 0; back < count; back++) {
        place = (place ? place : past->length) - 1;
        tokens[back] = past->ring[place];
    }
    return count;
}

/* `ids` has room for twice the tokens. */
static void penalise_window(const Problem *problem, const int32_t *tokens, int count, Ranked *ids, float *logits) {
    for (int back = 0; back < count; back++) ids[back] = (uint32_t)tokens[back];
    sort_ranked(ids, ids + count, count);
    for (int first = 0, end = 0; first < count && ids[first] < (Ranked)problem->num_valid; first = end) {
        while (end < count && ids[end] == ids[first]) end++;
        logits[ids[first]] = penalised(&problem->penalties, logits[ids[first]], true, true, end - first);
    }
}

/* For each offset from 1 on, how many tokens from there equal those from the start. It takes linear time, since
 * within the match that reaches furthest, the answers repeat those near the start. No negative id equals anything. */
static void measure_matches(const int32_t *tokens, int count, int32_t *lengths) {
    for (int offset = 1, furthest = 0, reach = 0; offset < count; offset++) {
        int length = offset < reach ? MIN(lengths[offset - furthest], reach - offset) : 0;
        while (offset + length < count && tokens[length] >= 0 && tokens[length] == tokens[offset + length]) length++;
        lengths[offset] = length;
        if (offset + length > reach) furthest = offset, reach = offset + length;
    }
}

static bool is_breaker(const Problem *problem, int32_t id) {
    const uint8_t *breakers = problem->built_in.dry.breakers;
    return breakers && id >= 0 && id < problem->vocab && breakers[id];
}

static void subtract_dry(const Problem *problem, int32_t *tokens, int count, Ranked *found, float *logits) {
    const Dry *dry = &problem->built_in.dry;
    int64_t most = MIN(MIN(problem->built_in.past.position - dry->start, dry->allowed_length + MAX_REPEAT), count);
    int longest = 0, total = 0, beyond = 0;
    while (longest < most && !is_breaker(problem, tokens[longest])) longest++;
    if (longest < dry->allowed_length) return;

    int32_t *lengths = tokens + count;
    measure_matches(tokens, count, lengths);
    for (int offset = 1; offset < count; offset++) {
        int32_t id = tokens[offset - 1], past_allowed = MIN(lengths[offset], longest) - (int)dry->allowed_length;
        if (past_allowed < 0 || tokens[offset] < 0 || id < 0 || id >= problem->num_valid) continue;
        if (is_breaker(problem, id)) continue;
        found[total++] = (Ranked)id << 32 | (uint32_t)past_allowed;
        beyond = MAX(beyond, past_allowed);
    }
    float penalties[MAX_REPEAT + 1] = {dry->multiplier};
    for (int at = 0; at < beyond; at++) penalties[at + 1] = MIN(penalties[at] * dry->base, MOST_PENALTY);
    sort_ranked(found, found + total, total);
    for (int at = 0; at < total; at++) { /* an id's longest match is its last */
        Ranked id = found[at] >> 32;
        if (at + 1 == total || found[at + 1] >> 32 != id) logits[id] -= penalties[(uint32_t)found[at]];
    }
}

bool penalise_repeats(const Problem *problem, float *logits) {
    const BuiltIn *own = &problem->built_in;
    int64_t searched = own->dry.multiplier > 0 ? own->dry.last_n : 0;
    int64_t room = MIN(MAX(own->last_n, searched), remembered(&own->past));
    if (room <= 0) return true;
    Ranked *entries = malloc(2 * room * (sizeof *entries + sizeof(int32_t)));
    if (!entries) return false;
    int32_t *tokens = (int32_t *)(entries + 2 * room);
    if (own->last_n > 0) {
        penalise_window(problem, tokens, copy_latest(&own->past, own->last_n, tokens), entries, logits);
    }
    if (searched) subtract_dry(problem, tokens, copy_latest(&own->past, searched, tokens), entries, logits);
    free(entries);
    return true;
}
