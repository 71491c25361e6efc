/* Which slot each of a step's tokens belongs to, and at which position.
 *
 * A graph's step is padded: every slot has a row of S tokens, of which the first few are real. A program's step is
 * flat: only the real tokens are there, one slot's after another's. Either way a slot's tokens are called a run. */
#pragma once

#include "node.h"

typedef struct {
    int32_t slot, start, count; /* `start` is the position of the first token */
    int32_t drafts;             /* how many of the last tokens are drafts */
    int32_t picks;              /* how many of the last tokens need logits. Only a flat step says */
    int32_t first_row, first_pick;
} Run;

struct FlatStep {
    const Run *runs;
    const int32_t *ids;
    int64_t run_count, slots;
    int64_t tokens[2], picked[2]; /* the leading axes of values: 1, and how many tokens there are or are picked */
};

/* The node's inputs that describe a padded step. `drafts` may be -1. */
typedef struct {
    int starts, counts, drafts;
} SlotInputs;

typedef struct {
    const Run *flat; /* or NULL */
    const int32_t *starts, *counts, *drafts;
    int64_t runs, capacity, width; /* `capacity` is how many slots the state has, and `width` is S */
} Slots;

/* For a step whose values have these two leading axes. */
bool read_slots(Node *, SlotInputs, const int64_t *leading, Slots *);
/* The successor of some state: in place if there is no output, or if the input and the output are one buffer. */
float *writable(Node *, const Tensor *state, int output);

static inline Run run_at(const Slots *slots, int64_t index) {
    if (slots->flat) return slots->flat[index];
    return (Run){.slot = (int32_t)index, .start = slots->starts ? slots->starts[index] : 0,
                 .count = slots->counts ? slots->counts[index] : (int32_t)slots->width,
                 .drafts = slots->drafts ? slots->drafts[index] : 0, .first_row = (int32_t)(index * slots->width)};
}

/* The run that a row belongs to, perhaps as its padding. */
static inline Run run_of(const Slots *slots, int64_t row) {
    if (!slots->flat) return run_at(slots, row / slots->width);
    int64_t low = 0, high = slots->runs;
    while (high - low > 1) {
        int64_t middle = (low + high) / 2;
        if (slots->flat[middle].first_row <= row) low = middle;
        else high = middle;
    }
    return slots->flat[low];
}

/* The row after a run and its padding. */
static inline int64_t end_of_rows(const Slots *slots, Run run) {
    return run.first_row + (slots->flat ? run.count : slots->width);
}
