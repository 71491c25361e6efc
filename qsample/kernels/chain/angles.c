/* The cosines and then the sines of a position x times each frequency, all times a scale.
 *
 * So no table limits the context. The angle is rounded to float32, as in transformers. The rest is in double
 * precision and calls nothing of the system's, so that it has the same bits everywhere. */
#include <math.h>

#include "chain.h"

typedef struct {
    int x;
    const float *frequencies;
    int64_t pairs;
    float scale;
} Settings;

typedef struct {
    const Settings *settings;
    Value x, out;
} Job;

static bool create(Chain *chain, Node *node, void *argument) {
    Settings *settings = argument;
    settings->x = operand(chain, node, "x");
    settings->scale = float_attribute(node, "scale", 1);
    settings->frequencies = vector_named(chain, node, "frequencies", &settings->pairs);
    return settings->frequencies || fail(node, "frequencies is missing");
}

/* Both are NaN for an angle so large that its quarter turns cannot be taken off exactly. */
static void cosine_and_sine(double angle, float *cos, float *sin) {
    if (!(fabs(angle) < 0x1p24)) {
        *cos = *sin = NAN;
        return;
    }
    double quarters = (angle * 0x1.45f306dc9c883p-1 + 0x1.8p52) - 0x1.8p52;
    double rest = (angle - quarters * 0x1.921fb54p0) - quarters * 0x1.10b4611a62633p-30; /* pi / 2, in two parts */
    double square = rest * rest, even = 1, odd = 1;
    _Pragma("GCC unroll 8") for (int power = 16; power; power -= 2) { /* Taylor's series, from the inside out */
        even = 1 - even * square * (1.0 / (power * (power - 1)));
        odd = 1 - odd * square * (1.0 / (power * (power + 1)));
    }
    const double turned[] = {even, -odd * rest, -even, odd * rest};
    *cos = (float)turned[(int64_t)quarters & 3];
    *sin = (float)turned[((int64_t)quarters + 3) & 3];
}

static void angles_of_row(const void *argument, int64_t row) {
    const Job *job = argument;
    const Settings *settings = job->settings;
    float position = *row_of(&job->x, row), *cos = row_of(&job->out, row), *sin = cos + settings->pairs;
    for (int64_t pair = 0; pair < settings->pairs; pair++) {
        cosine_and_sine(position * settings->frequencies[pair], cos + pair, sin + pair);
        cos[pair] *= settings->scale;
        sin[pair] *= settings->scale;
    }
}

static bool plan(Plan *plan, Node *node, const void *settings, void *argument) {
    Job *job = argument;
    job->settings = settings;
    if (!read_value(plan, node, job->settings->x, &job->x)) return false;
    add_phase(plan, (Phase){.work = angles_of_row, .job = job, .items = job->x.rows, .by_row = true});
    return make_result(plan, node, &job->x, 2 * job->settings->pairs, &job->out);
}

const Kind ANGLES = {"angles", sizeof(Settings), sizeof(Job), create, plan, NULL, false};
