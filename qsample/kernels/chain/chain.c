#include "chain.h"

#include <stdlib.h>

enum { MAX_STEPS = 1 << 14 };
#define MAX_BUFFER_BYTES ((int64_t)1 << 40)

static const Kind *const KINDS[] = {&ADD,    &ATTENTION, &CONVOLVE, &EXPERTS, &GATE,     &LINEAR, &LOG,
                                    &LOOKUP, &NORM,      &RECUR,    &ROTATE,  &SOFTPLUS, &SUM};

typedef struct {
    const Kind *kind;
    void *settings;
    int output;      /* which of the node's outputs its result is, or -1 */
    int last_reader; /* of its result */
} Step;

struct Chain {
    const Isa *isa;
    Team team;
    int inputs, outputs, count; /* the last output is the chain's scratch memory, and is not counted */
    Step *steps;
    bool *is_written; /* by output */
    size_t job_bytes;
};

struct Plan {
    const Chain *chain;
    Value *results; /* by step */
    Phase *phases;
    Buffer *placed, *scratch; /* those that are tensors of the graph, and those that are not */
    int phase_count, placed_count, scratch_count;
};

const Isa *isa_of(const Chain *chain) { return chain->isa; }

/* The node's inputs are numbered first, and then the steps' results. */
int optional_operand(Chain *chain, Node *node, const char *name) {
    int index = (int)int_attribute(node, name, 0, chain->inputs + node->step - 1, -1);
    if (index >= chain->inputs) chain->steps[index - chain->inputs].last_reader = node->step;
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
    *step = (Step){KINDS[kind], allocate(node, 1, KINDS[kind]->settings_size), output_named(chain, node, "out"), -1};
    chain->job_bytes += round_up(step->kind->job_size, sizeof(max_align_t));
    return step->settings && step->kind->create(chain, node, step->settings) && !has_failed(node);
}

static void *create(Node *node) {
    Chain *chain = allocate(node, 1, sizeof *chain);
    if (!chain) return NULL;
    team_init(&chain->team);
    chain->isa = choose_isa(node);
    chain->inputs = input_count(node);
    chain->outputs = output_count(node) - 1;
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

bool read_value(Plan *plan, Node *node, int index, Value *value) {
    if (index >= plan->chain->inputs) {
        *value = plan->results[index - plan->chain->inputs];
        return true;
    }
    Tensor tensor;
    if (!get_input(node, index, "an operand", &tensor)) return false;
    int64_t width = tensor.shape[tensor.rank - 1], rows = tensor.count / width;
    if (tensor.type != FLOAT32 || rows > MAX_SIZE) return fail(node, "an operand is huge, or not float32");
    *value = (Value){placed_at(plan, tensor.data, rows, width), rows, width, tensor.shape, tensor.rank - 1};
    return true;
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
    *result = *like;
    result->width = width;
    if (step->output < 0) {
        if (!(result->buffer = make_scratch(plan, node, like->rows, width * (int64_t)sizeof(float)))) return false;
        result->buffer->last_reader = MAX(node->step, step->last_reader);
    } else {
        int64_t shape[MAX_RANK + 1];
        for (int axis = 0; axis < like->leading_rank; axis++) shape[axis] = like->leading[axis];
        shape[like->leading_rank] = width;
        void *data = make_output(node, step->output, like->leading_rank + 1, shape);
        result->buffer = placed_at(plan, data, like->rows, width);
    }
    plan->results[node->step] = *result;
    return !has_failed(node);
}

void add_phase(Plan *plan, Phase phase) { plan->phases[plan->phase_count++] = phase; }

/* As an output, the scratch memory comes from ONNX Runtime's arena and belongs to this run alone. */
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

static bool plan_steps(Plan *plan, Node *node, char *jobs) {
    for (node->step = 0; node->step < plan->chain->count; node->step++) {
        const Step *step = &plan->chain->steps[node->step];
        if (!step->kind->plan(plan, node, step->settings, jobs)) return false;
        jobs += round_up(step->kind->job_size, sizeof(max_align_t));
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
        .phases = malloc(count * MAX_PHASES * sizeof(Phase)),
        .placed = malloc(count * MAX_BUFFERS * sizeof(Buffer)),
        .scratch = malloc(count * MAX_BUFFERS * sizeof(Buffer)),
    };
    char *jobs = calloc(chain->job_bytes, 1);
    bool is_done = jobs && plan.results && plan.phases && plan.placed && plan.scratch
                       ? plan_steps(&plan, node, jobs) && team_run(&chain->team, node, plan.phases, plan.phase_count)
                       : fail(node, "out of memory");
    free(jobs);
    free(plan.results);
    free(plan.phases);
    free(plan.placed);
    free(plan.scratch);
    return is_done;
}

const Operator CHAIN = {"Chain", (const int[]){FLOAT32}, 0, 0, create, run, destroy};
