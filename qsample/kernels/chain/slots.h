/* What the steps that keep state share: where each slot is, and how many of its tokens are real. */
#pragma once

#include "chain.h"

typedef struct {
    int starts, counts;
} SlotInputs;

typedef struct {
    const int32_t *starts, *counts;
    int64_t count, width; /* B and S */
} Slots;

SlotInputs slot_inputs(Chain *, Node *);
/* For a step whose operands are shaped `like` [slots, tokens, width]. */
bool read_slots(Node *, SlotInputs, const Value *like, Slots *);
/* The successor of some state: in place if the input and the output are one buffer. */
float *writable(Node *, const Tensor *state, int output);

static inline bool is_live(const Slots *slots, int64_t row) {
    return row % slots->width < slots->counts[row / slots->width];
}
