/* x times a matrix's transpose, plus a bias; with a gate, the activated first half of that times the second.
 * A row's adapter adds to the product, before the bias. */
#include <stdlib.h>

#include "matrix.h"

enum { RANKS_OF_AN_ITEM = 8 };

typedef struct {
    const Isa *isa;
    Packed *weight;
    Updates updates;
    float *bias;
    int x;
} Linear;

typedef struct {
    const Linear *linear;
    const Matrix *matrix;
    Value x, out;
    Value factors; /* x as the matrix's kernel reads it */
    int64_t panels, chunk;
    const Assignment *assignment;
    Buffer *shrunk; /* or NULL, if no row's adapter changes the matrix */
    int64_t items_of_a_piece;
} Job;

static bool create(Chain *chain, Node *node, void *settings) {
    Linear *linear = settings;
    linear->isa = isa_of(chain);
    linear->x = operand(chain, node, "x");
    if (!(linear->weight = pack_matrix(chain, node, gate_of(node), ""))) return false;

    const Matrix *matrix = &linear->weight->matrix;
    if (!read_updates(node, adapter_count(chain), matrix->columns, panel_count(matrix), &linear->updates)) return false;
    int64_t count, places = panel_count(matrix) * PANEL;
    const float *bias = vector_named(chain, node, "bias", &count);
    if (!bias) return true;
    if (count != matrix->rows) return fail(node, "bias must have a value for each row of weight");
    if (!(linear->bias = allocate(node, places, sizeof(float)))) return false;
    for (int64_t place = 0; place < places; place++) {
        int64_t row = row_at(matrix, place);
        if (row >= 0) linear->bias[place] = bias[row];
    }
    return true;
}

static void destroy(void *settings) {
    Linear *linear = settings;
    release_matrix(linear->weight);
    release_updates(&linear->updates);
    free(linear->bias);
}

static void quantize_row(const void *argument, int64_t row) {
    const Job *job = argument;
    job->linear->isa->quantize(job->matrix, row_of(&job->x, row), (char *)row_of(&job->factors, row));
}

static void shrink_piece(const void *argument, int64_t item) {
    const Job *job = argument;
    Piece piece = job->assignment->pieces[item / job->items_of_a_piece];
    Shrinking of;
    of.lora = &job->linear->updates.loras[piece.adapter];
    of.columns = job->x.width;
    of.rows = piece.count;
    of.first = (int)(item % job->items_of_a_piece) * RANKS_OF_AN_ITEM;
    of.end = MIN(of.first + RANKS_OF_AN_ITEM, of.lora->rank);
    for (int at = 0; at < piece.count; at++) {
        int32_t row = job->assignment->order[piece.first + at];
        of.x[at] = row_of(&job->x, row);
        of.out[at] = row_in(job->shrunk, row);
    }
    job->linear->isa->shrink(&of);
}

static void multiply_panel(const void *argument, int64_t item) {
    const Job *job = argument;
    Adapted adapted;
    if (job->shrunk) {
        int64_t stride = job->shrunk->row_bytes / (int64_t)sizeof(float);
        adapted = (Adapted){job->linear->updates.loras, job->assignment->adapters, job->shrunk->data, stride};
    }
    Product product = {
        .matrix = job->matrix,
        .adapted = job->shrunk ? &adapted : NULL,
        .bias = job->linear->bias,
        .x = job->factors.buffer->data,
        .x_stride = job->factors.stride,
        .out = job->out.buffer->data,
        .out_width = job->out.width,
    };
    int64_t first = item / job->panels * job->chunk;
    job->linear->isa->multiply(&product, item % job->panels, first, MIN(first + job->chunk, job->x.rows));
}

static bool plan_shrinking(Plan *plan, Node *node, Job *job) {
    if (!(job->assignment = assignment_of(plan, node, &job->x))) return false;
    int rank = rank_in_use(&job->linear->updates, job->assignment);
    if (!rank) return true;
    job->items_of_a_piece = divide_up(rank, RANKS_OF_AN_ITEM);
    add_phase(plan, (Phase){.work = shrink_piece, .job = job,
                            .items = job->assignment->piece_count * job->items_of_a_piece});
    return (job->shrunk = make_scratch(plan, node, job->x.rows, round_up(rank, GROUP) * (int64_t)sizeof(float)));
}

static bool plan(Plan *plan, Node *node, const void *settings, void *argument) {
    Job *job = argument;
    job->linear = settings;
    const Matrix *matrix = job->matrix = &job->linear->weight->matrix;
    if (!read_value(plan, node, job->linear->x, &job->x)) return false;
    if (job->x.width != matrix->columns) return fail(node, "x and weight differ in width");

    int64_t rows = job->x.rows;
    job->factors = job->x;
    if (is_quantized(matrix)) {
        job->factors.stride = factor_bytes(matrix);
        if (!(job->factors.buffer = make_scratch(plan, node, rows, job->factors.stride))) return false;
        add_phase(plan, (Phase){.work = quantize_row, .job = job, .items = rows, .by_row = true});
    }
    if (job->linear->updates.count && !plan_shrinking(plan, node, job)) return false;
    job->panels = panel_count(matrix);
    job->chunk = round_up(divide_up(rows, divide_up(rows, CHUNK)), 4);
    add_phase(plan, (Phase){.work = multiply_panel, .job = job, .items = divide_up(rows, job->chunk) * job->panels,
                            .weights = rows <= job->chunk ? matrix->panels : NULL, .item_bytes = matrix->panel_bytes});
    return make_result(plan, node, &job->x, result_width(matrix), &job->out);
}

const Kind LINEAR = {"linear", sizeof(Linear), sizeof(Job), create, plan, destroy, true};
