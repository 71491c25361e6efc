#include "slots.h"

#include <string.h>

SlotInputs slot_inputs(Chain *chain, Node *node) {
    return (SlotInputs){input_named(chain, node, "start_position"), input_named(chain, node, "num_tokens")};
}

bool read_slots(Node *node, SlotInputs inputs, const Value *like, Slots *slots) {
    if (like->leading_rank != 2) return fail(node, "an operand must be [slots, tokens, width]");
    Tensor starts, counts;
    if (!get_input(node, inputs.starts, "start_position", &starts) ||
        !get_input(node, inputs.counts, "num_tokens", &counts) ||
        !HAS_FORM(node, &starts, "start_position", INT32, like->leading[0], 1) ||
        !HAS_FORM(node, &counts, "num_tokens", INT32, like->leading[0], 1)) {
        return false;
    }
    *slots = (Slots){starts.data, counts.data, like->leading[0], like->leading[1]};
    for (int64_t slot = 0; slot < slots->count; slot++) {
        if (slots->counts[slot] < 0 || slots->counts[slot] > slots->width) {
            return fail(node, "num_tokens is out of range");
        }
    }
    return true;
}

float *writable(Node *node, const Tensor *state, int output) {
    float *data = make_output(node, output, state->rank, state->shape);
    if (data && data != state->data) memcpy(data, state->data, state->count * sizeof *data);
    return data;
}
