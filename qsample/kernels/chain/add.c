/* a + b, of one shape. */
#include "chain.h"

typedef struct {
    const Isa *isa;
    int a, b;
} Add;

typedef struct {
    const Isa *isa;
    Value a, b, out;
} Job;

static bool create(Chain *chain, Node *node, void *settings) {
    *(Add *)settings = (Add){isa_of(chain), operand(chain, node, "a"), operand(chain, node, "b")};
    return true;
}

static void add_row(const void *argument, int64_t row) {
    const Job *job = argument;
    job->isa->add(row_of(&job->a, row), row_of(&job->b, row), job->a.width, row_of(&job->out, row));
}

static bool plan(Plan *plan, Node *node, const void *settings, void *argument) {
    const Add *add = settings;
    Job *job = argument;
    job->isa = add->isa;
    if (!read_value(plan, node, add->a, &job->a) || !read_value(plan, node, add->b, &job->b)) return false;
    if (job->a.rows != job->b.rows || job->a.width != job->b.width) return fail(node, "a and b differ in shape");
    add_phase(plan, (Phase){.work = add_row, .job = job, .items = job->a.rows, .by_row = true});
    return make_result(plan, node, &job->a, job->a.width, &job->out);
}

const Kind ADD = {"add", sizeof(Add), sizeof(Job), create, plan, NULL, false};
