/* x over its root mean square, times a weight. */
#include "chain.h"

typedef struct {
    const Isa *isa;
    int x;
    float epsilon;
    const float *weight;
    int64_t width;
} Norm;

typedef struct {
    const Norm *norm;
    Value x, out;
} Job;

static bool create(Chain *chain, Node *node, void *settings) {
    Norm *norm = settings;
    *norm =
        (Norm){.isa = isa_of(chain), .x = operand(chain, node, "x"), .epsilon = float_attribute(node, "epsilon", 0)};
    norm->weight = vector_named(chain, node, "weight", &norm->width);
    return norm->weight || fail(node, "weight is missing");
}

static void normalize_row(const void *argument, int64_t row) {
    const Job *job = argument;
    const Norm *norm = job->norm;
    norm->isa->normalize(row_of(&job->x, row), norm->weight, norm->epsilon, norm->width, row_of(&job->out, row));
}

static bool plan(Plan *plan, Node *node, const void *settings, void *argument) {
    Job *job = argument;
    job->norm = settings;
    if (!read_value(plan, node, job->norm->x, &job->x)) return false;
    if (job->x.width != job->norm->width) return fail(node, "x and weight differ in width");
    add_phase(plan, (Phase){.work = normalize_row, .job = job, .items = job->x.rows, .by_row = true});
    return make_result(plan, node, &job->x, job->x.width, &job->out);
}

const Kind NORM = {"norm", sizeof(Norm), sizeof(Job), create, plan, NULL};
