/* What a router does with a row: its softmax, its largest columns, and reading or replacing columns by their index.
 *
 * An index that is out of range reads NaN, and replaces nothing. */
#include <math.h>
#include <string.h>

#include "chain.h"

typedef struct {
    const Isa *isa;
    int x, indices, updates;
    int64_t kept;  /* how many columns `top` keeps */
    int64_t width; /* how many columns each index of `take` stands for */
} Settings;

typedef struct {
    const Settings *settings;
    Value x, indices, updates, out;
} Job;

static bool create(Chain *chain, Node *node, void *settings) {
    *(Settings *)settings = (Settings){isa_of(chain),
                                       operand(chain, node, "x"),
                                       optional_operand(chain, node, "indices"),
                                       optional_operand(chain, node, "updates"),
                                       int_attribute(node, "kept", 1, MAX_SIZE, 1),
                                       int_attribute(node, "width", 1, MAX_SIZE, 1)};
    return true;
}

static void softmax_row(const void *argument, int64_t row) {
    const Job *job = argument;
    const float *x = row_of(&job->x, row);
    float *out = row_of(&job->out, row), peak = -INFINITY;
    for (int64_t at = 0; at < job->x.width; at++) peak = x[at] > peak || isnan(x[at]) ? x[at] : peak;
    job->settings->isa->weigh(x, job->x.width, (Weighing){peak, 1, -INFINITY}, out);
    double total = 0;
    for (int64_t at = 0; at < job->x.width; at++) total += out[at];
    for (int64_t at = 0; at < job->x.width; at++) out[at] /= (float)total;
}

/* The largest values in order, and then their indices. NaN is the largest of all, and on a tie the lower index wins. */
static void top_row(const void *argument, int64_t row) {
    const Job *job = argument;
    int64_t count = job->settings->kept;
    const float *x = row_of(&job->x, row);
    float *values = row_of(&job->out, row), *indices = values + count;
    for (int64_t at = 0; at < job->x.width; at++) {
        int64_t place = MIN(at, count);
        for (; place && !(x[at] <= values[place - 1]) && !isnan(values[place - 1]); place--) {
            if (place == count) continue;
            values[place] = values[place - 1];
            indices[place] = indices[place - 1];
        }
        if (place == count) continue;
        values[place] = x[at];
        indices[place] = (float)at;
    }
}

static void take_row(const void *argument, int64_t row) {
    const Job *job = argument;
    int64_t count = job->settings->width;
    const float *x = row_of(&job->x, row), *indices = row_of(&job->indices, row);
    float *out = row_of(&job->out, row);
    for (int64_t each = 0; each < job->indices.width; each++) {
        int64_t index = index_below(indices[each], job->x.width / count);
        for (int64_t at = 0; at < count; at++) *out++ = index < 0 ? NAN : x[index * count + at];
    }
}

static void put_row(const void *argument, int64_t row) {
    const Job *job = argument;
    const float *indices = row_of(&job->indices, row), *updates = row_of(&job->updates, row);
    float *out = memcpy(row_of(&job->out, row), row_of(&job->x, row), job->x.width * sizeof *out);
    for (int64_t each = 0; each < job->indices.width; each++) {
        int64_t index = index_below(indices[each], job->x.width);
        if (index >= 0) out[index] = updates[each];
    }
}

static bool finish(Plan *plan, Node *node, Job *job, const Value *like, int64_t width,
                   void (*work)(const void *, int64_t)) {
    add_phase(plan, (Phase){.work = work, .job = job, .items = like->rows, .by_row = true});
    return make_result(plan, node, like, width, &job->out);
}

static bool plan_softmax(Plan *plan, Node *node, const void *settings, void *argument) {
    Job *job = argument;
    job->settings = settings;
    return read_value(plan, node, job->settings->x, &job->x) &&
           finish(plan, node, job, &job->x, job->x.width, softmax_row);
}

static bool plan_top(Plan *plan, Node *node, const void *settings, void *argument) {
    Job *job = argument;
    job->settings = settings;
    if (!read_value(plan, node, job->settings->x, &job->x)) return false;
    if (job->settings->kept > job->x.width) return fail(node, "x has fewer columns than are to be kept");
    return finish(plan, node, job, &job->x, 2 * job->settings->kept, top_row);
}

static bool read_indexed(Plan *plan, Node *node, const Settings *settings, Job *job) {
    job->settings = settings;
    return read_value(plan, node, settings->indices, &job->indices) &&
           read_beside(plan, node, settings->x, &job->indices, &job->x);
}

static bool plan_take(Plan *plan, Node *node, const void *settings, void *argument) {
    Job *job = argument;
    return read_indexed(plan, node, settings, job) &&
           finish(plan, node, job, &job->indices, job->indices.width * job->settings->width, take_row);
}

static bool plan_put(Plan *plan, Node *node, const void *settings, void *argument) {
    Job *job = argument;
    if (!read_indexed(plan, node, settings, job) ||
        !read_beside(plan, node, job->settings->updates, &job->indices, &job->updates)) {
        return false;
    }
    if (job->updates.width != job->indices.width) return fail(node, "indices and updates differ in width");
    return finish(plan, node, job, &job->indices, job->x.width, put_row);
}

const Kind SOFTMAX = {"softmax", sizeof(Settings), sizeof(Job), create, plan_softmax, NULL, true};
const Kind TOP = {"top", sizeof(Settings), sizeof(Job), create, plan_top, NULL, true};
const Kind TAKE = {"take", sizeof(Settings), sizeof(Job), create, plan_take, NULL, true};
const Kind PUT = {"put", sizeof(Settings), sizeof(Job), create, plan_put, NULL, true};
