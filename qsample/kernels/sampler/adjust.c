/* nn/penalties.py: everything that changes a logit before the temperature does. */
#include <math.h>
#include <string.h>

#include "sampler.h"

float penalised(const Penalties *by, float logit, bool is_repeated, bool is_present, int32_t count) {
    if (by->repetition != 1 && is_repeated) logit = logit > 0 ? logit / by->repetition : logit * by->repetition;
    if (by->presence != 0 && is_present) logit -= by->presence;
    return by->frequency != 0 ? logit - (float)count * by->frequency : logit;
}

/* The history is read only for the penalties that are on. */
static float by_history(const Penalties *by, float logit, int64_t id) {
    const History *seen = &by->history;
    return penalised(by, logit, by->repetition != 1 && seen->repetition[id], by->presence != 0 && seen->presence[id],
                     by->frequency != 0 ? seen->frequency[id] : 0);
}

float adjusted(const Penalties *by, float logit, int32_t id) {
    if (by->mask && !by->mask[id]) return -INFINITY;
    float bias = 0;
    for (int64_t at = 0; at < by->biases; at++) bias += by->bias_ids[at] == id ? by->bias_values[at] : 0;
    for (int64_t at = 0; at < by->stops; at++) bias += by->stop_ids[at] == id ? -INFINITY : 0;
    return by_history(by, logit + bias, id);
}

float ceiling(const Penalties *by, float logit, int64_t generated) {
    float lift = 0, reward = MIN(by->repetition, 1);
    for (int64_t at = 0; at < by->biases; at++) lift += MAX(by->bias_values[at], 0);
    logit += lift;
    return MAX(logit / reward, logit * reward) - MIN(by->presence, 0) - (float)generated * MIN(by->frequency, 0);
}

static bool is_id(int32_t id, int64_t count) { return id >= 0 && id < count; }

bool changes_any(const Penalties *by, int64_t count) {
    bool changes = by->mask || by->repetition != 1 || by->presence != 0 || by->frequency != 0;
    for (int64_t at = 0; at < by->biases; at++) changes |= is_id(by->bias_ids[at], count);
    for (int64_t at = 0; at < by->stops; at++) changes |= is_id(by->stop_ids[at], count);
    return changes;
}

enum { STRETCH = 64 }; /* ids that are passed over together if the history has none of them */

static bool has_any(const void *entries, size_t size) {
    static const char ZEROS[STRETCH * sizeof(int32_t)];
    return memcmp(entries, ZEROS, size);
}

void adjust_all(const Penalties *by, const float *logits, int64_t count, float *out) {
    const History *seen = &by->history;
    memcpy(out, logits, count * sizeof *out);
    for (int64_t start = 0; start < count; start += STRETCH) {
        int64_t length = MIN(STRETCH, count - start);
        if ((by->repetition != 1 && has_any(seen->repetition + start, length)) ||
            (by->presence != 0 && has_any(seen->presence + start, length)) ||
            (by->frequency != 0 && has_any(seen->frequency + start, length * sizeof(int32_t)))) {
            for (int64_t id = start; id < start + length; id++) out[id] = by_history(by, logits[id], id);
        }
    }
    for (int64_t at = 0; at < by->biases; at++) {
        int32_t id = by->bias_ids[at];
        if (is_id(id, count)) out[id] = adjusted(by, logits[id], id);
    }
    for (int64_t at = 0; at < by->stops; at++) {
        if (is_id(by->stop_ids[at], count)) out[by->stop_ids[at]] = -INFINITY;
    }
    const uint8_t *mask = by->mask;
    for (int64_t id = 0; mask && id < count; id++) out[id] = mask[id] ? out[id] : -INFINITY;
}
