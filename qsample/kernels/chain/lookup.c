/* Rows of a matrix, by id. A table that is also the head is read from the head's panels, so that it is in memory once.
 * Any other is read where it lies, so that only the rows in use are. */
#include <math.h>
#include <string.h>

#include "matrix.h"

typedef struct {
    const Isa *isa;
    Packed *shared;
    Updates updates; /* of the table's transpose, by which a row of zeros with a one is multiplied */
    Matrix matrix;
    Stored stored;
    int ids, x; /* one of the two: an input of integers, or an operand that holds them as floats */
} Lookup;

typedef struct {
    const Lookup *lookup;
    Tensor ids;
    Value x, out;
    const Assignment *assignment; /* or NULL */
} Job;

static bool create(Chain *chain, Node *node, void *settings) {
    Lookup *lookup = settings;
    lookup->ids = input_named(chain, node, "ids");
    lookup->x = optional_operand(chain, node, "x");
    lookup->isa = isa_of(chain);
    Matrix *matrix = &lookup->matrix;
    if (!int_attribute(node, "shared", 0, 1, 0)) read_matrix(chain, node, matrix, &lookup->stored);
    else if ((lookup->shared = pack_matrix(chain, node, NO_GATE, ""))) *matrix = lookup->shared->matrix;
    return !has_failed(node) &&
           read_updates(node, adapter_count(chain), matrix->rows, divide_up(matrix->columns, PANEL), &lookup->updates);
}

static void destroy(void *settings) {
    Lookup *lookup = settings;
    release_matrix(lookup->shared);
    release_updates(&lookup->updates);
}

static void adapt_row(const Lookup *lookup, const Lora *lora, int64_t id, float *out) {
    float shrunk[MAX_LORA_RANK];
    int64_t stride = round_up(lookup->matrix.rows, GROUP), width = lookup->matrix.columns;
    for (int at = 0; at < lora->rank; at++) {
        shrunk[at] = float_at(lora->a, lora->storage, at * stride + id) * lora->scales[at];
    }
    for (int64_t start = 0; start < width; start += PANEL) {
        float results[1][PANEL] = {{0}};
        size_t bytes = MIN(PANEL, width - start) * sizeof *out;
        memcpy(results, out + start, bytes);
        lookup->isa->expand(lora, start / PANEL, shrunk, 0, 1, results);
        memcpy(out + start, results, bytes);
    }
}

static int64_t id_at(const Tensor *ids, int64_t row) {
    return ids->type == INT32 ? ((const int32_t *)ids->data)[row] : ((const int64_t *)ids->data)[row];
}

/* An operand's id that is out of range gives NaN. */
static void look_up(const void *argument, int64_t row) {
    const Job *job = argument;
    const Lookup *lookup = job->lookup;
    int64_t id = lookup->x < 0 ? id_at(&job->ids, row) : index_below(*row_of(&job->x, row), lookup->matrix.rows);
    float *out = row_of(&job->out, row);
    for (int64_t at = 0; id < 0 && at < job->out.width; at++) out[at] = NAN;
    if (id >= 0 && lookup->shared) unpack_row(&lookup->matrix, id, out);
    else if (id >= 0) read_row(&lookup->matrix, &lookup->stored, id, out);
    int32_t adapter = id >= 0 && job->assignment ? job->assignment->adapters[row] : -1;
    const Lora *lora = adapter < 0 ? NULL : &lookup->updates.loras[adapter];
    if (lora && lora->rank) adapt_row(lookup, lora, id, out);
}

static bool read_ids(Plan *plan, Node *node, Job *job) {
    const Lookup *lookup = job->lookup;
    if (lookup->x >= 0) {
        return read_value(plan, node, lookup->x, &job->x) &&
               (job->x.width == 1 || fail(node, "x must be one id a row"));
    }
    Tensor *ids = &job->ids;
    if (!get_input(node, lookup->ids, "ids", ids)) return false;
    if ((ids->type != INT32 && ids->type != INT64) || ids->count > MAX_SIZE) {
        return fail(node, "ids are too many, or not integers");
    }
    for (int64_t row = 0; row < ids->count; row++) {
        if (id_at(ids, row) < 0 || id_at(ids, row) >= lookup->matrix.rows) return fail(node, "an id is out of range");
    }
    job->x = (Value){.rows = ids->count, .leading = ids->shape, .leading_rank = ids->rank};
    return true;
}

static bool plan(Plan *plan, Node *node, const void *settings, void *argument) {
    Job *job = argument;
    job->lookup = settings;
    if (!read_ids(plan, node, job)) return false;
    if (job->lookup->updates.count && !(job->assignment = assignment_of(plan, node, &job->x))) return false;
    add_phase(plan, (Phase){.work = look_up, .job = job, .items = job->x.rows, .by_row = true});
    return make_result(plan, node, &job->x, job->lookup->matrix.columns, &job->out);
}

const Kind LOOKUP = {"lookup", sizeof(Lookup), sizeof(Job), create, plan, destroy, true};
