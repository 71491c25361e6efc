#include "standalone.h"

#include <stdlib.h>
#include <string.h>

#include "../chain/chain.h"
#include "../sampler/sampler.h"
#include "../sampler/scorer.h"
#include "../system/system.h"

enum { WORTH_SHRINKING = 1 << 25 };

struct Instance {
    const Operator *operator;
    void *kernel;
    Threads *threads;
    const Attribute *attributes; /* sorted by name. They last only while the operator is made */
    Array *const *inputs, *const *outputs;
    int attribute_count, input_count, output_count;
};

static const Instance *instance_of(const Node *node) { return node->own; }

static int by_name(const void *name, const void *attribute) {
    return strcmp(name, ((const Attribute *)attribute)->name);
}

static const Attribute *attribute_named(const Node *node, const char *name) {
    const Instance *instance = instance_of(node);
    return bsearch(name, instance->attributes, instance->attribute_count, sizeof(Attribute), by_name);
}

static bool find_float(Node *node, const char *name, float *value) {
    const Attribute *found = attribute_named(node, name);
    if (found) *value = (float)found->number;
    return found;
}

static bool find_int(Node *node, const char *name, int64_t *value) {
    const Attribute *found = attribute_named(node, name);
    if (found) *value = !found->text && found->number >= 0 && found->number < 0x1p53 ? (int64_t)found->number : -1;
    return found;
}

static bool find_text(Node *node, const char *name, char *value, size_t size) {
    const Attribute *found = attribute_named(node, name);
    if (found) strcpy(value, found->text && strlen(found->text) < size ? found->text : "");
    return found;
}

static bool find_input(Node *node, int index, Tensor *tensor) {
    const Array *array = index < instance_of(node)->input_count ? instance_of(node)->inputs[index] : NULL;
    if (!array || !array->data) return false;
    *tensor = (Tensor){array->data, array->shape, array->type, array->rank, 0, array->use == STATE};
    return true;
}

static bool find_constant(Node *node, int index, Tensor *tensor) {
    return find_input(node, index, tensor) && instance_of(node)->inputs[index]->use == CONSTANT;
}

static void *output_memory(Node *node, int index, int rank, const int64_t *shape) {
    Array *array = index < instance_of(node)->output_count ? instance_of(node)->outputs[index] : NULL;
    if (!array || rank > MAX_RANK) return NULL;
    int64_t bytes = array->type == BOOL ? 1 : 4;
    for (int axis = 0; axis < rank; axis++) bytes *= shape[axis];
    if (array->use != GROWS) return bytes <= array->bytes ? array->data : NULL;

    if (bytes > array->bytes || (array->bytes > WORTH_SHRINKING && bytes < array->bytes / 4)) {
        free_aligned(array->data);
        array->data = allocate_aligned(LINE, round_up(bytes, LINE));
        array->bytes = array->data ? bytes : 0;
        if (!array->data) fail(node, "out of memory");
    }
    array->rank = rank;
    memcpy(array->shape, shape, rank * sizeof *shape);
    return array->data;
}

static bool in_parallel(Node *node, Task *task, int count, void *argument) {
    share_task(instance_of(node)->threads, task, count, argument);
    return true;
}

static const Host HOST = {true, find_int, find_float, find_text, find_constant, find_input, output_memory, in_parallel};

EXPORTED void qsample_close_operator(Instance *instance) {
    instance->operator->destroy(instance->kernel);
    for (int index = 0; index < instance->output_count; index++) {
        Array *array = instance->outputs[index];
        if (array->use != GROWS) continue;
        free_aligned(array->data);
        *array = (Array){.type = array->type, .use = GROWS};
    }
    free(instance);
}

EXPORTED Instance *qsample_open_operator(const char *name, const Attribute *attributes, int attribute_count,
                                         Array *const *inputs, int input_count, Array *const *outputs,
                                         int output_count, Threads *threads, char *error) {
    static const Operator *const OPERATORS[] = {&CHAIN, &SAMPLER, &SCORER};
    Node node = {.host = &HOST, .inputs = input_count, .outputs = output_count, .step = -1};
    Instance *instance = NULL;
    for (int index = 0; index < LENGTH(OPERATORS); index++) {
        if (strcmp(name, OPERATORS[index]->name) || !(instance = allocate(&node, 1, sizeof *instance))) continue;
        *instance = (Instance){.operator = OPERATORS[index], .threads = threads, .attributes = attributes,
                               .inputs = inputs, .outputs = outputs, .attribute_count = attribute_count,
                               .input_count = input_count, .output_count = output_count};
        node.own = instance;
        instance->kernel = instance->operator->create(&node);
    }
    if (!instance) fail(&node, "there is no operator %s", name);
    if (!has_failed(&node)) return instance;
    if (instance) qsample_close_operator(instance);
    memcpy(error, node.error, ERROR_BYTES);
    return NULL;
}

/* Runs must follow one another with no gap, and none may be empty. */
static bool check_step(Node *node, const FlatStep *step) {
    int64_t rows = 0, picks = 0;
    for (const Run *run = step->runs; run < step->runs + step->run_count; rows += run->count, picks += run++->picks) {
        if (run->slot < 0 || run->slot >= step->slots || run->count < 1 || run->start < 0 ||
            run->start > MAX_SIZE - run->count || run->drafts < 0 || run->drafts > run->count ||
            (run->picks && run->picks <= run->drafts) || run->picks > run->count || run->first_row != rows ||
            run->first_pick != picks) {
            return fail(node, "run %d of the step is out of range", (int)(run - step->runs));
        }
    }
    return (rows && rows <= MAX_SIZE && rows == step->tokens[1] && picks == step->picked[1]) ||
           fail(node, "the step's runs do not add up");
}

EXPORTED bool qsample_run_operator(Instance *instance, const FlatStep *step, char *error) {
    Node node = {.host = &HOST, .own = instance, .flat = step, .step = -1};
    bool can_run = step ? check_step(&node, step) : instance->operator == &SAMPLER || fail(&node, "there is no step");
    if (can_run) instance->operator->run(instance->kernel, &node);
    if (has_failed(&node)) memcpy(error, node.error, ERROR_BYTES);
    return !has_failed(&node);
}
