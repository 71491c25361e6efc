/* Linear attention, a token at a time, on the state [B, heads, key size, value size]. nn/recurrence.py defines it. */
#include <math.h>
#include <string.h>

#include "chain.h"

enum { MAX_HEAD_SIZE = 1024 };
enum { QUERY, KEY, VALUE, DECAY, RATE };

typedef struct {
    const Isa *isa;
    int operands[RATE + 1], state, state_out;
    SlotInputs slots;
} Recur;

typedef struct {
    const Recur *recur;
    Value given[RATE + 1], out;
    Slots slots;
    float *state;
    int64_t heads, sharing; /* how many heads there are, and how many of them share a query and a key */
    int key_size, value_size;
} Job;

static bool create(Chain *chain, Node *node, void *settings) {
    static const char *const NAMES[] = {"query", "key", "value", "decay", "rate"};
    Recur *recur = settings;
    recur->isa = isa_of(chain);
    for (int which = QUERY; which <= RATE; which++) {
        recur->operands[which] = (which == RATE ? optional_operand : operand)(chain, node, NAMES[which]);
    }
    recur->slots = slot_inputs(chain, node);
    recur->state = input_named(chain, node, "state");
    recur->state_out = successor_named(chain, node, "state_out");
    return true;
}

static void recall(const Job *job, const float *matrix, const float *by, float *out) {
    job->recur->isa->accumulate(&(Accumulation){
        .a = {by}, .b = matrix, .storage = AS_FLOAT32, .b_stride = job->value_size, .b_group_stride = GROUP,
        .out = out, .rows = 1, .depth = job->key_size, .groups = job->value_size / GROUP, .from_zero = true,
    });
}

static void scan_head(const void *argument, int64_t item) {
    const Job *job = argument;
    const Isa *isa = job->recur->isa;
    Run run = run_at(&job->slots, item / job->heads);
    int64_t head = item % job->heads, shared = head / job->sharing * job->key_size;
    int size = job->value_size;
    float *matrix = job->state + (run.slot * job->heads + head) * job->key_size * size;
    if (run.count && !run.start) memset(matrix, 0, job->key_size * size * sizeof *matrix);

    for (int64_t row = run.first_row; row < end_of_rows(&job->slots, run); row++) {
        float fade, missing[MAX_HEAD_SIZE], *out = row_of(&job->out, row) + head * size;
        if (row >= run.first_row + run.count) {
            memset(out, 0, size * sizeof *out);
            continue;
        }
        const float *key = row_of(&job->given[KEY], row) + shared, *decay = row_of(&job->given[DECAY], row) + head;
        const float *added = row_of(&job->given[VALUE], row) + head * size;
        isa->weigh(decay, 1, (Weighing){0, 1, -INFINITY}, &fade);
        if (isnan(*decay)) fade = NAN;
        if (job->recur->operands[RATE] >= 0) {
            float rate = row_of(&job->given[RATE], row)[head];
            recall(job, matrix, key, missing);
            isa->blend(missing, -rate * fade, added, rate, size);
            added = missing;
        }
        for (int at = 0; at < job->key_size; at++) isa->blend(matrix + at * size, fade, added, key[at], size);
        recall(job, matrix, row_of(&job->given[QUERY], row) + shared, out);
    }
}

static bool plan(Plan *plan, Node *node, const void *settings, void *argument) {
    Job *job = argument;
    const Recur *recur = job->recur = settings;
    Value *given = job->given;
    int last = recur->operands[RATE] < 0 ? DECAY : RATE;
    for (int which = QUERY; which <= last; which++) {
        if (!read_value(plan, node, recur->operands[which], &given[which])) return false;
        if (given[which].rows != given[QUERY].rows) return fail(node, "the operands differ in their rows");
    }
    Tensor state;
    if (!read_slots_of(node, recur->slots, &given[QUERY], &job->slots) ||
        !get_input(node, recur->state, "state", &state) ||
        !HAS_FORM(node, &state, "state", FLOAT32, job->slots.capacity, given[DECAY].width, ANY, ANY)) {
        return false;
    }
    int64_t heads = job->heads = state.shape[1], key_size = state.shape[2], value_size = state.shape[3];
    int64_t width = given[KEY].width;
    if (key_size > MAX_HEAD_SIZE || value_size > MAX_HEAD_SIZE || value_size % GROUP) {
        return fail(node, "a head may be %d wide, and its values must be whole groups of %d", MAX_HEAD_SIZE, GROUP);
    }
    if (given[QUERY].width != width || width % key_size || heads % (width / key_size) ||
        given[VALUE].width != heads * value_size || given[last].width != heads) {
        return fail(node, "the operands do not fit the state's heads");
    }
    job->sharing = heads / (width / key_size);
    job->key_size = (int)key_size;
    job->value_size = (int)value_size;
    if (!(job->state = writable(node, &state, recur->state_out))) return false;
    add_phase(plan, (Phase){.work = scan_head, .job = job, .items = job->slots.runs * heads});
    return make_result(plan, node, &given[QUERY], heads * value_size, &job->out);
}

const Kind RECUR = {"recur", sizeof(Recur), sizeof(Job), create, plan, NULL, false};
