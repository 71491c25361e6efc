/* Rows of a matrix, by id. It spares a model whose head is its embedding table a second copy of it. */
#include "matrix.h"

typedef struct {
    Packed *table;
    int ids;
} Lookup;

typedef struct {
    const Matrix *table;
    Tensor ids;
    Value out;
} Job;

static bool create(Chain *chain, Node *node, void *settings) {
    Lookup *lookup = settings;
    lookup->ids = input_named(chain, node, "ids");
    return (lookup->table = pack_matrix(chain, node, NO_GATE, ""));
}

static void destroy(void *settings) { release_matrix(((Lookup *)settings)->table); }

static int64_t id_at(const Tensor *ids, int64_t row) {
    return ids->type == INT32 ? ((const int32_t *)ids->data)[row] : ((const int64_t *)ids->data)[row];
}

static void look_up(const void *argument, int64_t row) {
    const Job *job = argument;
    unpack_row(job->table, id_at(&job->ids, row), row_of(&job->out, row));
}

static bool plan(Plan *plan, Node *node, const void *settings, void *argument) {
    const Lookup *lookup = settings;
    Job *job = argument;
    Tensor *ids = &job->ids;
    job->table = &lookup->table->matrix;
    if (!get_input(node, lookup->ids, "ids", ids)) return false;
    if ((ids->type != INT32 && ids->type != INT64) || ids->count > MAX_SIZE) {
        return fail(node, "ids are too many, or not integers");
    }
    for (int64_t row = 0; row < ids->count; row++) {
        if (id_at(ids, row) < 0 || id_at(ids, row) >= job->table->rows) return fail(node, "an id is out of range");
    }
    add_phase(plan, (Phase){.work = look_up, .job = job, .items = ids->count, .by_row = true});
    Value like = {.rows = ids->count, .leading = ids->shape, .leading_rank = ids->rank};
    return make_result(plan, node, &like, job->table->columns, &job->out);
}

const Kind LOOKUP = {"lookup", sizeof(Lookup), sizeof(Job), create, plan, destroy};
