/* x over its root mean square, times a weight, plus any bias. For a LayerNorm, x is centred first. */
#include "chain.h"

typedef struct {
    const Isa *isa;
    int x;
    float epsilon;
    bool is_centred;
    const float *weight, *bias;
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
    if (!norm->weight) return fail(node, "weight is missing");
    int64_t count = norm->width;
    norm->is_centred = int_attribute(node, "centred", 0, 1, 0);
    norm->bias = vector_named(chain, node, "bias", &count);
    return count == norm->width || fail(node, "weight and bias differ in width");
}

static void normalize_row(const void *argument, int64_t row) {
    const Job *job = argument;
    const Norm *norm = job->norm;
    const float *x = row_of(&job->x, row);
    float *out = row_of(&job->out, row);
    if (norm->is_centred) norm->isa->centre(x, norm->width, out);
    norm->isa->normalize(norm->is_centred ? out : x, norm->weight, norm->epsilon, norm->width, out);
    if (norm->bias) norm->isa->add(out, norm->bias, norm->width, out);
}

static bool plan(Plan *plan, Node *node, const void *settings, void *argument) {
    Job *job = argument;
    job->norm = settings;
    if (!read_value(plan, node, job->norm->x, &job->x)) return false;
    if (job->x.width != job->norm->width) return fail(node, "x and weight differ in width");
    add_phase(plan, (Phase){.work = normalize_row, .job = job, .items = job->x.rows, .by_row = true});
    return make_result(plan, node, &job->x, job->x.width, &job->out);
}

const Kind NORM = {"norm", sizeof(Norm), sizeof(Job), create, plan, NULL, true};
