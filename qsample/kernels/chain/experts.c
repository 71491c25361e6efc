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
    int count, x, weights;
    int chosen, choices; /* one of the two: an input of integers, or an operand that holds them as floats */
} Experts;

typedef struct {
    int32_t expert, first, end; /* places in the sorted order */
} Share;

typedef struct {
    const Experts *experts;
    const int64_t *chosen; /* [rows, each], or NULL */
    Value x, choices, weights, out;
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
        .choices = optional_operand(chain, node, "choices"),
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
        if (own->has_zeros != first->has_zeros) return fail(node, "all of the experts must have zeros, or none");
    }
    return true;
}

static void destroy(void *settings) {
    Experts *experts = settings;
    for (int expert = 0; expert < experts->count; expert++) release_matrix(experts->matrices[expert]);
    free(experts->matrices);
}

static int64_t expert_at(const Job *job, int64_t choice) {
    return job->chosen ? job->chosen[choice]
                       : MAX(0, index_below(row_of(&job->choices, 0)[choice], job->experts->count));
}

static void sort_choices(const void *argument, UNUSED int64_t item) {
    const Job *job = argument;
    int32_t next[MAX_EXPERTS], *places = job->places->data, first = 0;
    Share *share = memset(job->shares->data, 0, job->most_shares * sizeof *share);
    memset(next, 0, job->experts->count * sizeof *next);
    for (int64_t choice = 0; choice < job->rows * job->each; choice++) next[expert_at(job, choice)]++;
    for (int expert = 0; expert < job->experts->count; expert++) {
        int32_t count = next[expert];
        if (count) *share++ = (Share){expert, first, first + count};
        next[expert] = first;
        first += count;
    }
    for (int64_t choice = 0; choice < job->rows * job->each; choice++) places[choice] = next[expert_at(job, choice)]++;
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

/* `choices` gets their shape, whichever way they come. */
static bool read_choices(Plan *plan, Node *node, Job *job) {
    const Experts *experts = job->experts;
    if (experts->choices >= 0) return read_value(plan, node, experts->choices, &job->choices);
    Tensor chosen;
    if (!get_input(node, experts->chosen, "chosen", &chosen) || !HAS_FORM(node, &chosen, "chosen", INT64, ANY, ANY)) {
        return false;
    }
    job->chosen = chosen.data;
    job->choices =
        (Value){.rows = chosen.shape[0], .width = chosen.shape[1], .leading = chosen.shape, .leading_rank = 1};
    for (int64_t choice = 0; choice < chosen.count; choice++) {
        if (job->chosen[choice] < 0 || job->chosen[choice] >= experts->count) {
            return fail(node, "chosen is out of range");
        }
    }
    return true;
}

static bool plan(Plan *plan, Node *node, const void *settings, void *argument) {
    Job *job = argument;
    const Experts *experts = job->experts = settings;
    const Matrix *matrix = &experts->matrices[0]->matrix;
    bool is_summed = experts->weights >= 0;
    if (!read_choices(plan, node, job) || !read_value(plan, node, experts->x, &job->x) ||
        (is_summed && !read_value(plan, node, experts->weights, &job->weights))) {
        return false;
    }
    job->rows = job->choices.rows;
    job->each = job->choices.width;
    int64_t count = job->rows * job->each;
    if (count > MAX_SIZE) return fail(node, "chosen is huge");
    if (is_summed && (job->weights.rows != job->rows || job->weights.width != job->each)) {
        return fail(node, "weights and chosen differ in shape");
    }
    if (job->x.width == job->each * matrix->columns) job->x = in_parts(job->x, job->each);
    if (job->x.width != matrix->columns || (job->x.rows != job->rows && job->x.rows != count)) {
        return fail(node, "x must be as wide as an expert, with a row for each token or each choice");
    }
    job->panels = panel_count(matrix);
    job->most_shares = MIN(experts->count, count);
    job->places = make_scratch(plan, node, 1, count * (int64_t)sizeof(int32_t));
    job->shares = make_scratch(plan, node, 1, job->most_shares * (int64_t)sizeof(Share));
    job->factors = make_scratch(plan, node, count, factor_bytes(matrix));
    job->products = make_scratch(plan, node, count, result_width(matrix) * (int64_t)sizeof(float));

    add_phase(plan, (Phase){.work = sort_choices, .job = job, .items = 1});
    add_phase(plan, (Phase){.work = place_choice, .job = job, .items = count});
    add_phase(plan, (Phase){.work = multiply_panel, .job = job, .items = job->most_shares * job->panels});
    add_phase(plan, (Phase){.work = collect_row, .job = job, .items = is_summed ? job->rows : count});

    Value like = job->choices;
    int64_t parts = is_summed || job->chosen ? 1 : job->each;
    if (job->chosen && !is_summed) like = (Value){.rows = count, .leading = like.leading, .leading_rank = 2};
    if (!make_result(plan, node, &like, parts * result_width(matrix), &job->out)) return false;
    job->out = in_parts(job->out, parts);
    return true;
}

const Kind EXPERTS = {"experts", sizeof(Experts), sizeof(Job), create, plan, destroy, false};
