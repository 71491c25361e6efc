#include "chain.h"

#include <stdlib.h>

enum { MAX_STEPS = 1 << 14 };
#define MAX_BUFFER_BYTES ((int64_t)1 << 40)

static const Kind *const KINDS[] = {&ADD,    &ANGLES, &ARRANGE, &ATTENTION, &CONVOLVE, &EXPERTS, &GATE, &IDS,
                                    &LINEAR, &LOG,    &LOOKUP,  &MAP,       &NORM,     &PICK,    &PUT,  &POSITIONS,
                                    &RECUR,  &ROTATE, &SOFTMAX, &SOFTPLUS,  &SUM,      &TAKE,    &TOP};

typedef struct {
    const Kind *kind;
    void *settings;
    int output;      /* which of the node's outputs its result is, or -1 */
    int last_reader; /* of its result */
    int64_t parts;
    bool is_picked; /* it works on the picked tokens only, of which a flat step may have none */
    size_t job_at;
} Step;

struct Chain {
    const Isa *isa;
    Team team;
    int inputs, outputs, count; /* the last output is the chain's scratch memory, and is not counted */
    int adapters, by_slot;      /* how many, and the input that has each slot's */
    Step *steps;
    bool *is_written; /* by output */
    size_t job_bytes;
};

struct Plan {
    const Chain *chain;
    Value *results; /* by step */
    char *jobs;
    Phase *phases;
    Buffer *placed, *scratch; /* those that are tensors of the graph, and those that are not */
    int phase_count, placed_count, scratch_count;
    Assignment assignments[2]; /* of the tokens and of the picks, once a step has asked */
};

const Isa *isa_of(const Chain *chain) { return chain->isa; }

int adapter_count(const Chain *chain) { return chain->adapters; }

/* The node's inputs are numbered first, apart from those of adapters, and then the steps' results. */
int optional_operand(Chain *chain, Node *node, const char *name) {
    int index = (int)int_attribute(node, name, 0, chain->inputs + node->step - 1, -1);
    if (index >= chain->inputs) {
        Step *source = &chain->steps[index - chain->inputs];
        source->last_reader = node->step;
        chain->steps[node->step].is_picked |= source->is_picked;
    }
    return index;
}

int operand(Chain *chain, Node *node, const char *name) {
    int index = optional_operand(chain, node, name);
    if (index < 0) fail(node, "%s is missing", name);
    return index;
}

int input_named(Chain *chain, Node *node, const char *name) {
    return (int)int_attribute(node, name, 0, chain->inputs - 1, -1);
}

int output_named(Chain *chain, Node *node, const char *name) {
    int index = (int)int_attribute(node, name, 0, chain->outputs - 1, -1);
    if (index >= 0 && chain->is_written[index]) fail(node, "%s is written twice", name);
    if (index >= 0) chain->is_written[index] = true;
    return index;
}

int successor_named(Chain *chain, Node *node, const char *name) {
    int index = node->host->is_flat ? -1 : output_named(chain, node, name);
    if (index < 0 && !node->host->is_flat) fail(node, "%s is missing", name);
    return index;
}

SlotInputs slot_inputs(Chain *chain, Node *node) {
    return (SlotInputs){input_named(chain, node, "start_position"), input_named(chain, node, "num_tokens"),
                        input_named(chain, node, "num_drafts")};
}

const float *vector_named(Chain *chain, Node *node, const char *name, int64_t *count) {
    int index = input_named(chain, node, name);
    Tensor tensor;
    if (index < 0 || !get_constant(node, index, name, &tensor) || !HAS_FORM(node, &tensor, name, FLOAT32, ANY)) {
        return NULL;
    }
    *count = tensor.count;
    return tensor.data;
}

static bool create_step(Chain *chain, Node *node) {
    const char *names[LENGTH(KINDS)];
    for (int index = 0; index < LENGTH(KINDS); index++) names[index] = KINDS[index]->name;
    int kind = choice_attribute(node, "kind", names, LENGTH(KINDS));
    if (kind < 0) return fail(node, "kind is missing");

    Step *step = &chain->steps[node->step];
    *step = (Step){
        .kind = KINDS[kind],
        .settings = allocate(node, 1, KINDS[kind]->settings_size),
        .output = output_named(chain, node, "out"),
        .last_reader = -1,
        .parts = int_attribute(node, "parts", 1, KINDS[kind]->takes_parts ? MAX_SIZE : 1, 1),
        .is_picked = KINDS[kind] == &PICK,
        .job_at = chain->job_bytes,
    };
    chain->job_bytes += round_up(step->kind->job_size, sizeof(max_align_t));
    return step->settings && step->kind->create(chain, node, step->settings) && !has_failed(node);
}

static void *create(Node *node) {
    Chain *chain = allocate(node, 1, sizeof *chain);
    if (!chain) return NULL;
    team_init(&chain->team);
    chain->isa = choose_isa(node);
    chain->adapters = (int)int_attribute(node, "adapters", 0, MAX_ADAPTERS, 0);
    chain->by_slot = (int)int_attribute(node, "adapter", 0, node->inputs - 1, -1);
    chain->inputs = chain->by_slot < 0 ? node->inputs : chain->by_slot;
    chain->outputs = node->outputs - 1;
    int count = (int)int_attribute(node, "steps", 1, MAX_STEPS, 1);
    chain->steps = allocate(node, count, sizeof *chain->steps);
    chain->is_written = allocate(node, chain->outputs + 1, sizeof(bool));
    if (has_failed(node)) return chain;

    chain->count = count;
    for (node->step = 0; node->step < count; node->step++) {
        if (!create_step(chain, node)) return chain;
    }
    node->step = -1;
    for (int index = 0; index < chain->outputs; index++) {
        if (!chain->is_written[index]) fail(node, "no step writes output %d", index);
    }
    return chain;
}

static void destroy(void *kernel) {
    Chain *chain = kernel;
    if (!chain) return;
    for (Step *step = chain->steps; step && step < chain->steps + chain->count; step++) {
        if (step->settings && step->kind->destroy) step->kind->destroy(step->settings);
        free(step->settings);
    }
    free(chain->steps);
    free(chain->is_written);
    free(chain);
}

static Buffer *placed_at(Plan *plan, void *data, int64_t rows, int64_t width) {
    Buffer *buffer = &plan->placed[plan->placed_count++];
    *buffer = (Buffer){.data = data, .rows = rows, .row_bytes = width * (int64_t)sizeof(float)};
    return buffer;
}

static bool read_input(Plan *plan, Node *node, int index, Value *value) {
    Tensor tensor;
    if (!get_input(node, index, "an operand", &tensor)) return false;
    int64_t width = tensor.shape[tensor.rank - 1], rows = tensor.count / width;
    if (tensor.type != FLOAT32 || rows > MAX_SIZE) return fail(node, "an operand is huge, or not float32");
    Buffer *buffer = placed_at(plan, tensor.data, rows, width);
    *value = (Value){buffer, rows, width, buffer->row_bytes, tensor.shape, tensor.rank - 1};
    return true;
}

bool read_value(Plan *plan, Node *node, int index, Value *value) {
    if (index >= plan->chain->inputs) *value = plan->results[index - plan->chain->inputs];
    else if (!read_input(plan, node, index, value)) return false;
    int64_t parts = plan->chain->steps[node->step].parts;
    if (parts == 1) return true;
    if (value->width % parts || value->rows * parts > MAX_SIZE) return fail(node, "parts does not fit an operand");
    *value = in_parts(*value, parts);
    return true;
}

bool read_beside(Plan *plan, Node *node, int index, const Value *like, Value *value) {
    if (!read_value(plan, node, index, value)) return false;
    if (value->rows == 1 && !value->leading_rank) value->stride = 0;
    return !value->stride || value->rows == like->rows || fail(node, "the operands differ in their rows");
}

bool read_slots_of(Node *node, SlotInputs inputs, const Value *like, Slots *slots) {
    if (like->leading_rank != 2) return fail(node, "an operand must be [slots, tokens, width]");
    return read_slots(node, inputs, like->leading, slots);
}

const void *job_of(const Plan *plan, int index, const Kind *kind) {
    const Step *step = index < plan->chain->inputs ? NULL : &plan->chain->steps[index - plan->chain->inputs];
    return step && step->kind == kind ? plan->jobs + step->job_at : NULL;
}

const Assignment *assignment_of(Plan *plan, Node *node, const Value *x) {
    const Chain *chain = plan->chain;
    bool is_picked = chain->steps[node->step].is_picked;
    Assignment *found = &plan->assignments[is_picked];
    if (!found->adapters && !assign_adapters(node, chain->by_slot, chain->adapters, is_picked, found)) return NULL;
    return x->rows == found->rows || fail(node, "an adapter needs one row of x for each token") ? found : NULL;
}

/* A buffer is used again only in its own shape, so that phases by row never touch each other's rows. */
Buffer *make_scratch(Plan *plan, Node *node, int64_t rows, int64_t row_bytes) {
    if (row_bytes > MAX_BUFFER_BYTES / rows) {
        fail(node, "it would need too much memory");
        return NULL;
    }
    Buffer *buffer = plan->scratch, *end = buffer + plan->scratch_count;
    while (buffer < end &&
           !(buffer->last_reader < node->step && buffer->rows == rows && buffer->row_bytes == row_bytes)) {
        buffer++;
    }
    plan->scratch_count += buffer == end;
    *buffer = (Buffer){.rows = rows, .row_bytes = row_bytes, .last_reader = node->step};
    return buffer;
}

bool make_result(Plan *plan, Node *node, const Value *like, int64_t width, Value *result) {
    const Step *step = &plan->chain->steps[node->step];
    Value whole = *like;
    whole.rows /= step->parts;
    whole.width = width * step->parts;
    whole.stride = whole.width * (int64_t)sizeof(float);
    if (like->rows % step->parts || whole.width > MAX_SIZE) return fail(node, "the result is huge, or not whole parts");
    if (step->output < 0) {
        if (!(whole.buffer = make_scratch(plan, node, whole.rows, whole.stride))) return false;
        whole.buffer->last_reader = MAX(node->step, step->last_reader);
    } else {
        int64_t shape[MAX_RANK + 1];
        for (int axis = 0; axis < like->leading_rank; axis++) shape[axis] = like->leading[axis];
        shape[like->leading_rank] = whole.width;
        void *data = make_output(node, step->output, like->leading_rank + 1, shape);
        whole.buffer = placed_at(plan, data, whole.rows, whole.width);
    }
    plan->results[node->step] = whole;
    *result = in_parts(whole, step->parts);
    return !has_failed(node);
}

void add_phase(Plan *plan, Phase phase) { plan->phases[plan->phase_count++] = phase; }

/* As an output, the scratch memory comes from the host and belongs to this run alone. */
static bool place_scratch(Plan *plan, Node *node) {
    int64_t bytes = LINE;
    for (int index = 0; index < plan->scratch_count; index++) {
        bytes += round_up(plan->scratch[index].rows * plan->scratch[index].row_bytes, LINE);
    }
    char *next = make_output(node, plan->chain->outputs, 1, (int64_t[]){bytes / (int64_t)sizeof(float)});
    if (!next) return false;
    next += -(uintptr_t)next % LINE;
    for (Buffer *buffer = plan->scratch; buffer < plan->scratch + plan->scratch_count; buffer++) {
        buffer->data = next;
        next += round_up(buffer->rows * buffer->row_bytes, LINE);
    }
    return true;
}

static bool plan_steps(Plan *plan, Node *node) {
    for (node->step = 0; node->step < plan->chain->count; node->step++) {
        const Step *step = &plan->chain->steps[node->step];
        if (step->is_picked && node->flat && !node->flat->picked[1]) continue;
        if (!step->kind->plan(plan, node, step->settings, plan->jobs + step->job_at)) return false;
    }
    node->step = -1;
    return place_scratch(plan, node);
}

static bool run(void *kernel, Node *node) {
    Chain *chain = kernel;
    size_t count = chain->count;
    Plan plan = {
        .chain = chain,
        .results = malloc(count * sizeof(Value)),
        .jobs = calloc(chain->job_bytes, 1),
        .phases = malloc(count * MAX_PHASES * sizeof(Phase)),
        .placed = malloc(count * MAX_BUFFERS * sizeof(Buffer)),
        .scratch = malloc(count * MAX_BUFFERS * sizeof(Buffer)),
    };
    bool is_done = plan.jobs && plan.results && plan.phases && plan.placed && plan.scratch
                       ? plan_steps(&plan, node) && team_run(&chain->team, node, plan.phases, plan.phase_count)
                       : fail(node, "out of memory");
    free(plan.jobs);
    free(plan.results);
    free(plan.phases);
    free(plan.placed);
    free(plan.scratch);
    for (int index = 0; index < LENGTH(plan.assignments); index++) free_assignment(&plan.assignments[index]);
    return is_done;
}

const Operator CHAIN = {"Chain", (const int[]){FLOAT32}, 0, 0, create, run, destroy};
