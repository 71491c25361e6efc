#include "slots.h"

#include <string.h>

static const int32_t *column(Node *node, int index, const char *name, int64_t slots) {
    Tensor tensor;
    return get_input(node, index, name, &tensor) && HAS_FORM(node, &tensor, name, INT32, slots, 1) ? tensor.data : NULL;
}

bool read_slots(Node *node, SlotInputs inputs, const int64_t *leading, Slots *slots) {
    const FlatStep *flat = node->flat;
    if (flat) {
        *slots = (Slots){.flat = flat->runs, .runs = flat->run_count, .capacity = flat->slots};
        return (leading[0] == 1 && leading[1] == flat->tokens[1]) || fail(node, "an operand lacks some of the tokens");
    }
    int64_t count = leading[0];
    *slots = (Slots){.runs = count, .capacity = count, .width = leading[1]};
    slots->starts = column(node, inputs.starts, "start_position", count);
    slots->counts = column(node, inputs.counts, "num_tokens", count);
    if (inputs.drafts >= 0) slots->drafts = column(node, inputs.drafts, "num_drafts", count);
    if (count * slots->width > MAX_SIZE) fail(node, "the step has too many tokens");
    for (int64_t index = 0; index < count && !has_failed(node); index++) {
        Run run = run_at(slots, index);
        if (run.count < 0 || run.count > slots->width) fail(node, "num_tokens is out of range");
        if (run.drafts < 0 || run.drafts > run.count) fail(node, "num_drafts is out of range");
    }
    return !has_failed(node);
}

float *writable(Node *node, const Tensor *state, int output) {
    float *data = output < 0 ? writable_input(node, state) : make_output(node, output, state->rank, state->shape);
    if (data && data != state->data) memcpy(data, state->data, state->count * sizeof *data);
    return data;
}
