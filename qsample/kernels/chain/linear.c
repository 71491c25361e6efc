/* x times a matrix's transpose, plus a bias; with a gate, the activated first half of that times the second. */
#include <stdlib.h>

#include "matrix.h"

typedef struct {
    const Isa *isa;
    Packed *weight;
    float *bias;
    int x;
} Linear;

typedef struct {
    const Linear *linear;
    const Matrix *matrix;
    Value x, out;
    Value factors; /* x as the matrix's kernel reads it */
    int64_t panels, chunk;
} Job;

static bool create(Chain *chain, Node *node, void *settings) {
    Linear *linear = settings;
    linear->isa = isa_of(chain);
    linear->x = operand(chain, node, "x");
    if (!(linear->weight = pack_matrix(chain, node, gate_of(node), ""))) return false;

    const Matrix *matrix = &linear->weight->matrix;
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
    free(linear->bias);
}

static void quantize_row(const void *argument, int64_t row) {
    const Job *job = argument;
    job->linear->isa->quantize(job->matrix, row_of(&job->x, row), (char *)row_of(&job->factors, row));
}

static void multiply_panel(const void *argument, int64_t item) {
    const Job *job = argument;
    Product product = {
        .matrix = job->matrix,
        .bias = job->linear->bias,
        .x = job->factors.buffer->data,
        .x_stride = job->factors.stride,
        .out = job->out.buffer->data,
        .out_width = job->out.width,
    };
    int64_t first = item / job->panels * job->chunk;
    job->linear->isa->multiply(&product, item % job->panels, first, MIN(first + job->chunk, job->x.rows));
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
    job->panels = panel_count(matrix);
    job->chunk = round_up(divide_up(rows, divide_up(rows, CHUNK)), 4);
    add_phase(plan, (Phase){.work = multiply_panel, .job = job, .items = divide_up(rows, job->chunk) * job->panels,
                            .weights = rows <= job->chunk ? matrix->panels : NULL, .item_bytes = matrix->panel_bytes});
    return make_result(plan, node, &job->x, result_width(matrix), &job->out);
}

const Kind LINEAR = {"linear", sizeof(Linear), sizeof(Job), create, plan, destroy, true};
