/* The sum of each row, in one order wherever the row lies in memory. */
#include "chain.h"

typedef struct {
    Value x, out;
} Job;

static bool create(Chain *chain, Node *node, void *x) {
    *(int *)x = operand(chain, node, "x");
    return true;
}

static void sum_row(const void *argument, int64_t row) {
    const Job *job = argument;
    const float *x = row_of(&job->x, row);
    double total = 0;
    for (int64_t at = 0; at < job->x.width; at++) total += x[at];
    *row_of(&job->out, row) = (float)total;
}

static bool plan(Plan *plan, Node *node, const void *x, void *argument) {
    Job *job = argument;
    if (!read_value(plan, node, *(const int *)x, &job->x)) return false;
    add_phase(plan, (Phase){.work = sum_row, .job = job, .items = job->x.rows, .by_row = true});
    return make_result(plan, node, &job->x, 1, &job->out);
}

const Kind SUM = {"sum", sizeof(int), sizeof(Job), create, plan, NULL, true};
