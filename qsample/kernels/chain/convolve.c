/* Each channel over its latest inputs, which the state [B, taps - 1, channels] keeps, oldest first.
 *
 * The input may be multiplied by a gate `before`, and the result by a gate `after`. */
#include <string.h>

#include "chain.h"

enum { STRIP = 256 }; /* channels in an item */
enum { X, BEFORE, AFTER };

typedef struct {
    int operands[3], at[3], state, state_out;
    SlotInputs slots;
    Tensor taps;
    const float *bias;
} Convolve;

typedef struct {
    const Convolve *convolve;
    Value factors[3], out;
    Slots slots;
    float *state;
    int64_t strips;
} Job;

static bool create(Chain *chain, Node *node, void *settings) {
    static const char *const NAMES[][2] = {{"x", "x_at"}, {"before", "before_at"}, {"after", "after_at"}};
    Convolve *convolve = settings;
    for (int which = X; which <= AFTER; which++) {
        convolve->operands[which] = (which == X ? operand : optional_operand)(chain, node, NAMES[which][0]);
        convolve->at[which] = (int)int_attribute(node, NAMES[which][1], 0, MAX_SIZE, 0);
    }
    convolve->slots = slot_inputs(chain, node);
    convolve->state = input_named(chain, node, "state");
    convolve->state_out = successor_named(chain, node, "state_out");
    if (!get_constant(node, input_named(chain, node, "taps"), "taps", &convolve->taps) ||
        !HAS_FORM(node, &convolve->taps, "taps", FLOAT32, ANY, ANY)) {
        return false;
    }
    int64_t count = convolve->taps.shape[1];
    convolve->bias = vector_named(chain, node, "bias", &count);
    return count == convolve->taps.shape[1] || fail(node, "bias must have a value for each channel");
}

static void apply_gate(const Job *job, int which, int64_t row, int64_t first, int count, float *values) {
    if (job->convolve->operands[which] < 0) return;
    const float *gate = row_of(&job->factors[which], row) + job->convolve->at[which] + first;
    for (int at = 0; at < count; at++) values[at] *= gate[at];
}

static void convolve_strip(const void *argument, int64_t item) {
    const Job *job = argument;
    const Convolve *convolve = job->convolve;
    Run run = run_at(&job->slots, item / job->strips);
    int64_t first = item % job->strips * STRIP;
    int64_t kept = convolve->taps.shape[0] - 1, channels = convolve->taps.shape[1];
    int count = (int)MIN(STRIP, channels - first);
    size_t bytes = count * sizeof(float);
    const float *taps = (const float *)convolve->taps.data + first;
    float *state = job->state + run.slot * kept * channels + first;
    for (int64_t tap = 0; tap < kept && run.count && !run.start; tap++) memset(state + tap * channels, 0, bytes);

    for (int64_t row = run.first_row; row < end_of_rows(&job->slots, run); row++) {
        float newest[STRIP], *out = memset(row_of(&job->out, row) + first, 0, bytes);
        if (row >= run.first_row + run.count) continue;
        memcpy(newest, row_of(&job->factors[X], row) + convolve->at[X] + first, bytes);
        apply_gate(job, BEFORE, row, first, count, newest);
        if (convolve->bias) memcpy(out, convolve->bias + first, bytes);
        for (int64_t tap = 0; tap <= kept; tap++) {
            const float *input = tap < kept ? state + tap * channels : newest;
            for (int at = 0; at < count; at++) out[at] += input[at] * taps[tap * channels + at];
            if (tap) memcpy(state + (tap - 1) * channels, input, bytes);
        }
        apply_gate(job, AFTER, row, first, count, out);
    }
}

static bool plan(Plan *plan, Node *node, const void *settings, void *argument) {
    Job *job = argument;
    const Convolve *convolve = job->convolve = settings;
    int64_t kept = convolve->taps.shape[0] - 1, channels = convolve->taps.shape[1];
    for (int which = X; which <= AFTER; which++) {
        Value *factor = &job->factors[which];
        if (convolve->operands[which] < 0) continue;
        if (!read_value(plan, node, convolve->operands[which], factor)) return false;
        if (factor->rows != job->factors[X].rows || factor->width < convolve->at[which] + channels) {
            return fail(node, "x and its gates must have the same rows, with room for the channels");
        }
    }
    Tensor state;
    if (!read_slots_of(node, convolve->slots, &job->factors[X], &job->slots) ||
        !get_input(node, convolve->state, "state", &state) ||
        !HAS_FORM(node, &state, "state", FLOAT32, job->slots.capacity, kept, channels) ||
        !(job->state = writable(node, &state, convolve->state_out))) {
        return false;
    }
    job->strips = divide_up(channels, STRIP);
    add_phase(plan, (Phase){.work = convolve_strip, .job = job, .items = job->slots.runs * job->strips});
    return make_result(plan, node, &job->factors[X], channels, &job->out);
}

const Kind CONVOLVE = {"convolve", sizeof(Convolve), sizeof(Job), create, plan, NULL, false};
