/* log(x) and log(1 + exp(x)), with the same bits for a value wherever it lies in its tensor. */
#include <float.h>
#include <math.h>

#include "../sampler/sampler.h"
#include "chain.h"

typedef struct {
    const Isa *isa;
    int x;
} Settings;

typedef struct {
    const Isa *isa;
    Value x, out;
} Job;

static bool create(Chain *chain, Node *node, void *settings) {
    *(Settings *)settings = (Settings){isa_of(chain), operand(chain, node, "x")};
    return true;
}

static float log_of_any(float x) {
    if (!(x > 0 && x < INFINITY)) return x == 0 ? -INFINITY : x > 0 ? x : NAN;
    return x < FLT_MIN ? logarithm(x * 0x1p24f) - logarithm(0x1p24f) : logarithm(x);
}

static void log_row(const void *argument, int64_t row) {
    const Job *job = argument;
    const float *x = row_of(&job->x, row);
    float *out = row_of(&job->out, row);
    for (int64_t at = 0; at < job->x.width; at++) out[at] = log_of_any(x[at]);
}

/* As max(x, 0) + log(1 + exp(-|x|)), which cannot overflow. */
static void softplus_row(const void *argument, int64_t row) {
    const Job *job = argument;
    const float *x = row_of(&job->x, row);
    float *out = row_of(&job->out, row);
    for (int64_t at = 0; at < job->x.width; at++) out[at] = -fabsf(x[at]);
    job->isa->weigh(out, job->x.width, (Weighing){0, 1, -INFINITY}, out);
    for (int64_t at = 0; at < job->x.width; at++) {
        float small = out[at], sum = 1 + small; /* the quotient makes up for what this sum rounds away */
        out[at] = (x[at] < 0 ? 0 : x[at]) + (sum > 1 ? logarithm(sum) * (small / (sum - 1)) : small);
    }
}

static bool plan_rows(Plan *plan, Node *node, const Settings *settings, Job *job, void (*work)(const void *, int64_t)) {
    job->isa = settings->isa;
    if (!read_value(plan, node, settings->x, &job->x)) return false;
    add_phase(plan, (Phase){.work = work, .job = job, .items = job->x.rows, .by_row = true});
    return make_result(plan, node, &job->x, job->x.width, &job->out);
}

static bool plan_log(Plan *plan, Node *node, const void *settings, void *job) {
    return plan_rows(plan, node, settings, job, log_row);
}

static bool plan_softplus(Plan *plan, Node *node, const void *settings, void *job) {
    return plan_rows(plan, node, settings, job, softplus_row);
}

const Kind LOG = {"log", sizeof(Settings), sizeof(Job), create, plan_log, NULL, true};
const Kind SOFTPLUS = {"softplus", sizeof(Settings), sizeof(Job), create, plan_softplus, NULL, true};
