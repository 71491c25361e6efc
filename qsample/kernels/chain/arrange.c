/* A row made of columns of the operands a, b, c and d. It stands for any reshaping, slicing, joining or repeating.
 *
 * `stretches` [count, 4] lists the pieces in order: which operand, the first column, the step, and how many columns. */
#include <string.h>

#include "chain.h"

enum { SOURCES = 4 };

typedef struct {
    int32_t source, first, step, count;
} Stretch;

typedef struct {
    int sources[SOURCES];
    const Stretch *stretches;
    int64_t count, width, needed[SOURCES]; /* how wide each operand must be */
} Settings;

typedef struct {
    const Settings *settings;
    Value sources[SOURCES], out;
} Job;

static bool create(Chain *chain, Node *node, void *argument) {
    static const char *const NAMES[SOURCES] = {"a", "b", "c", "d"};
    Settings *settings = argument;
    for (int source = 0; source < SOURCES; source++) {
        settings->sources[source] = (source ? optional_operand : operand)(chain, node, NAMES[source]);
    }
    Tensor table;
    if (!get_constant(node, input_named(chain, node, "stretches"), "stretches", &table) ||
        !HAS_FORM(node, &table, "stretches", INT32, ANY, 4)) {
        return false;
    }
    settings->stretches = table.data;
    settings->count = table.shape[0];
    for (const Stretch *each = table.data; each < settings->stretches + settings->count; each++) {
        int64_t last = each->first + (int64_t)each->step * (each->count - (int64_t)1);
        if (each->source < 0 || each->source >= SOURCES || settings->sources[each->source] < 0 || each->count < 1 ||
            MIN(each->first, last) < 0) {
            return fail(node, "stretches is out of range");
        }
        settings->needed[each->source] = MAX(settings->needed[each->source], MAX(each->first, last) + 1);
        settings->width += each->count;
    }
    return true;
}

static void arrange_row(const void *argument, int64_t row) {
    const Job *job = argument;
    const Stretch *each = job->settings->stretches, *end = each + job->settings->count;
    for (float *out = row_of(&job->out, row); each < end; out += each++->count) {
        const float *from = row_of(&job->sources[each->source], row) + each->first;
        if (each->step == 1) memcpy(out, from, each->count * sizeof *out);
        else for (int64_t at = 0; at < each->count; at++) out[at] = from[at * each->step];
    }
}

static bool plan(Plan *plan, Node *node, const void *given, void *argument) {
    Job *job = argument;
    const Settings *settings = job->settings = given;
    for (int source = 0; source < SOURCES; source++) {
        if (settings->sources[source] < 0) continue;
        if (!read_beside(plan, node, settings->sources[source], job->sources, &job->sources[source])) return false;
        if (job->sources[source].width < settings->needed[source]) return fail(node, "an operand is too narrow");
    }
    add_phase(plan, (Phase){.work = arrange_row, .job = job, .items = job->sources->rows, .by_row = true});
    return make_result(plan, node, job->sources, settings->width, &job->out);
}

const Kind ARRANGE = {"arrange", sizeof(Settings), sizeof(Job), create, plan, NULL, false};
