/* Each row of x times the matrices that it has chosen; with weights, the weighted sum of those products.
 *
 * The choices are sorted by expert, so that a matrix is read once, and only if some row chose it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "matrix.h"

enum { MAX_EXPERTS = 4096 };

typedef struct {
    const Isa *isa;
    Packed **matrices;
    int count, x, chosen, weights;
} Experts;

typedef struct {
    int32_t expert, first, end; /* places in the sorted order */
} Share;

typedef struct {
    const Experts *experts;
    const int64_t *chosen; /* [rows, each] */
    Value x, weights, out;
    int64_t rows, each, panels, most_shares;
    Buffer *places, *shares;    /* of each choice; of each expert that has any, and then empty ones */
    Buffer *factors, *products; /* in the sorted order */
} Job;

static bool create(Chain *chain, Node *node, void *settings) {
    Experts *experts = settings;
    *experts = (Experts){
        .isa = isa_of(chain),
        .x = operand(chain, node, "x"),
        .chosen = input_named(chain, node, "chosen"),
        .weights = optional_operand(chain, node, "weights"),
    };
    int count = (int)int_attribute(node, "experts", 1, MAX_EXPERTS, 1);
    if (!(experts->matrices = allocate(node, count, sizeof *experts->matrices))) return false;
    while (experts->count < count) {
        char suffix[16];
        snprintf(suffix, sizeof suffix, ".%d", experts->count);
        Packed *packed = pack_matrix(chain, node, gate_of(node), suffix);
        if (!packed) return false;
        experts->matrices[experts->count++] = packed;
        const Matrix *own = &packed->matrix, *first = &experts->matrices[0]->matrix;
        if (own->rows != first->rows || own->columns != first->columns || own->block != first->block) {
            return fail(node, "the experts must have one shape");
        }
    }
    return true;
}

static void destroy(void *settings) {
    Experts *experts = settings;
    for (int expert = 0; expert < experts->count; expert++) release_matrix(experts->matrices[expert]);
    free(experts->matrices);
}

static void sort_choices(const void *argument, UNUSED int64_t item) {
    const Job *job = argument;
    int32_t next[MAX_EXPERTS], *places = job->places->data, first = 0;
    Share *share = memset(job->shares->data, 0, job->most_shares * sizeof *share);
    memset(next, 0, job->experts->count * sizeof *next);
    for (int64_t choice = 0; choice < job->rows * job->each; choice++) next[job->chosen[choice]]++;
    for (int expert = 0; expert < job->experts->count; expert++) {
        int32_t count = next[expert];
        if (count) *share++ = (Share){expert, first, first + count};
        next[expert] = first;
        first += count;
    }
    for (int64_t choice = 0; choice < job->rows * job->each; choice++) places[choice] = next[job->chosen[choice]]++;
}

static void place_choice(const void *argument, int64_t choice) {
    const Job *job = argument;
    const Matrix *matrix = &job->experts->matrices[0]->matrix;
    const float *x = row_of(&job->x, job->x.rows == job->rows ? choice / job->each : choice);
    char *factors = row_in(job->factors, ((const int32_t *)job->places->data)[choice]);
    if (is_quantized(matrix)) job->experts->isa->quantize(matrix, x, factors);
    else memcpy(factors, x, job->factors->row_bytes);
}

static void multiply_panel(const void *argument, int64_t item) {
    const Job *job = argument;
    const Share *share = (const Share *)job->shares->data + item / job->panels;
    Product product = {
        .matrix = &job->experts->matrices[share->expert]->matrix,
        .x = job->factors->data,
        .x_stride = job->factors->row_bytes,
        .out = job->products->data,
        .out_width = job->out.width,
    };
    for (int64_t first = share->first; first < share->end; first += CHUNK) {
        job->experts->isa->multiply(&product, item % job->panels, first, MIN(first + CHUNK, share->end));
    }
}

static void collect_row(const void *argument, int64_t row) {
    const Job *job = argument;
    const int32_t *places = job->places->data;
    float *out = row_of(&job->out, row);
    if (job->experts->weights < 0) {
        memcpy(out, row_in(job->products, places[row]), job->out.width * sizeof *out);
        return;
    }
    memset(out, 0, job->out.width * sizeof *out);
    for (int64_t choice = 0; choice < job->each; choice++) {
        const float *product = row_in(job->products, places[row * job->each + choice]);
        float weight = row_of(&job->weights, row)[choice];
        for (int64_t at = 0; at < job->out.width; at++) out[at] += product[at] * weight;
    }
}

static bool read_choices(Plan *plan, Node *node, Job *job, Tensor *chosen) {
    const Experts *experts = job->experts;
    if (!get_input(node, experts->chosen, "chosen", chosen) || !HAS_FORM(node, chosen, "chosen", INT64, ANY, ANY)) {
        return false;
    }
    job->chosen = chosen->data;
    job->rows = chosen->shape[0];
    job->each = chosen->shape[1];
    if (chosen->count > MAX_SIZE) return fail(node, "chosen is huge");
    for (int64_t choice = 0; choice < chosen->count; choice++) {
        if (job->chosen[choice] < 0 || job->chosen[choice] >= experts->count) return fail(node, "chosen is out of range");
    }
    if (experts->weights < 0) return true;
    if (!read_value(plan, node, experts->weights, &job->weights)) return false;
    return (job->weights.rows == job->rows && job->weights.width == job->each) ||
           fail(node, "weights and chosen differ in shape");
}

static bool plan(Plan *plan, Node *node, const void *settings, void *argument) {
    Job *job = argument;
    const Experts *experts = job->experts = settings;
    const Matrix *matrix = &experts->matrices[0]->matrix;
    Tensor chosen;
    if (!read_choices(plan, node, job, &chosen) || !read_value(plan, node, experts->x, &job->x)) return false;
    if (job->x.width != matrix->columns || (job->x.rows != job->rows && job->x.rows != chosen.count)) {
        return fail(node, "x must be as wide as an expert, with a row for each token or each choice");
    }
    job->panels = panel_count(matrix);
    job->most_shares = MIN(experts->count, chosen.count);
    job->places = make_scratch(plan, node, 1, chosen.count * (int64_t)sizeof(int32_t));
    job->shares = make_scratch(plan, node, 1, job->most_shares * (int64_t)sizeof(Share));
    job->factors = make_scratch(plan, node, chosen.count, factor_bytes(matrix));
    job->products = make_scratch(plan, node, chosen.count, result_width(matrix) * (int64_t)sizeof(float));

    bool is_summed = experts->weights >= 0;
    Value like = {.rows = is_summed ? job->rows : chosen.count, .leading = chosen.shape, .leading_rank = 2 - is_summed};
    add_phase(plan, (Phase){.work = sort_choices, .job = job, .items = 1});
    add_phase(plan, (Phase){.work = place_choice, .job = job, .items = chosen.count});
    add_phase(plan, (Phase){.work = multiply_panel, .job = job, .items = job->most_shares * job->panels});
    add_phase(plan, (Phase){.work = collect_row, .job = job, .items = like.rows});
    return make_result(plan, node, &like, result_width(matrix), &job->out);
}

const Kind EXPERTS = {"experts", sizeof(Experts), sizeof(Job), create, plan, destroy};
