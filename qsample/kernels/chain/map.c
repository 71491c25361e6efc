/* A function of each column of up to three operands. One that has a single column stands for all of them.
 *
 * Each function is exact, or is one rounding of IEEE's. Truth is 1 and falsehood 0. */
#include <math.h>

#include "chain.h"

/* Name, how many operands, and the value. The maximum and the minimum keep NaN. */
#define FUNCTIONS(X)                         \
    X(add, 2, a + b)                         \
    X(subtract, 2, a - b)                    \
    X(multiply, 2, a * b)                    \
    X(divide, 2, a / b)                      \
    X(maximum, 2, a > b || a != a ? a : b)   \
    X(minimum, 2, a < b || a != a ? a : b)   \
    X(greater, 2, a > b)                     \
    X(at_least, 2, a >= b)                   \
    X(equal, 2, a == b)                      \
    X(where, 3, a != 0 ? b : c)              \
    X(root, 1, sqrtf(a))                     \
    X(floor, 1, floorf(a))                   \
    X(truncate, 1, truncf(a))                \
    X(magnitude, 1, fabsf(a))                \
    X(sign, 1, a > 0 ? 1 : a < 0 ? -1 : a)

enum { OPERANDS = 3, STRIP = 256 /* columns at once */ };

typedef void Function(const float *a, const float *b, const float *c, int count, float *restrict out);

#define DEFINE(name, operands, value)                                                                      \
    static void map_##name(const float *of_a, const float *of_b, const float *of_c, int count, float *restrict out) { \
        for (int at = 0; at < count; at++) {                                                               \
            UNUSED float a = of_a[at], b = of_b[at], c = of_c[at];                                         \
            out[at] = (value);                                                                             \
        }                                                                                                  \
    }
FUNCTIONS(DEFINE)

typedef struct {
    Function *function;
    int count, operands[OPERANDS];
} Settings;

typedef struct {
    const Settings *settings;
    Value operands[OPERANDS], out;
} Job;

static bool create(Chain *chain, Node *node, void *argument) {
#define NAME(name, ...) #name,
#define ENTRY(name, operands, ...) {.function = map_##name, .count = operands},
    static const char *const NAMES[] = {FUNCTIONS(NAME)}, *const OF_OPERANDS[OPERANDS] = {"a", "b", "c"};
    static const Settings ENTRIES[] = {FUNCTIONS(ENTRY)};
    int choice = choice_attribute(node, "function", NAMES, LENGTH(NAMES));
    if (choice < 0) return fail(node, "function is missing");
    Settings *settings = argument;
    *settings = ENTRIES[choice];
    for (int each = 0; each < settings->count; each++) {
        settings->operands[each] = operand(chain, node, OF_OPERANDS[each]);
    }
    return true;
}

static void map_row(const void *argument, int64_t row) {
    const Job *job = argument;
    int64_t width = job->out.width;
    float repeated[OPERANDS][STRIP];
    for (int64_t start = 0; start < width; start += STRIP) {
        const float *of[OPERANDS];
        for (int each = 0; each < OPERANDS; each++) {
            const Value *operand = &job->operands[each < job->settings->count ? each : 0];
            const float *x = row_of(operand, row);
            of[each] = operand->width == width ? x + start : repeated[each];
            for (int at = 0; !start && operand->width != width && at < MIN(STRIP, width); at++) repeated[each][at] = *x;
        }
        job->settings->function(of[0], of[1], of[2], (int)MIN(STRIP, width - start), row_of(&job->out, row) + start);
    }
}

static bool plan(Plan *plan, Node *node, const void *given, void *argument) {
    Job *job = argument;
    const Settings *settings = job->settings = given;
    Value like = {0};
    for (int each = 0; each < settings->count; each++) {
        Value *operand = &job->operands[each];
        if (!read_value(plan, node, settings->operands[each], operand)) return false;
        int64_t width = MAX(like.width, operand->width);
        if (!each || operand->leading_rank) like = *operand;
        like.width = width;
    }
    for (Value *operand = job->operands; operand < job->operands + settings->count; operand++) {
        if (!operand->leading_rank) operand->stride = 0;
        if ((operand->stride && operand->rows != like.rows) || (operand->width != 1 && operand->width != like.width)) {
            return fail(node, "the operands differ in shape");
        }
    }
    add_phase(plan, (Phase){.work = map_row, .job = job, .items = like.rows, .by_row = true});
    return make_result(plan, node, &like, like.width, &job->out);
}

const Kind MAP = {"map", sizeof(Settings), sizeof(Job), create, plan, NULL, false};
