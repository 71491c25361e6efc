/* Rotary embedding of x [slots, tokens, heads, size], where attention cannot take it in. */
#include <string.h>

#include "chain.h"

typedef struct {
    const Isa *isa;
    int x, starts;
    bool is_interleaved;
    Tensor cos, sin; /* [positions, pairs] */
} Rotation;

typedef struct {
    const Rotation *rotation;
    const int32_t *starts;
    Value x, out;
} Job;

static bool create(Chain *chain, Node *node, void *settings) {
    Rotation *rotation = settings;
    rotation->isa = isa_of(chain);
    rotation->x = operand(chain, node, "x");
    rotation->starts = input_named(chain, node, "start_position");
    rotation->is_interleaved = int_attribute(node, "interleaved", 0, 1, 0);
    return get_constant(node, input_named(chain, node, "cos"), "cos", &rotation->cos) &&
           get_constant(node, input_named(chain, node, "sin"), "sin", &rotation->sin) &&
           HAS_FORM(node, &rotation->cos, "cos", FLOAT32, ANY, ANY) &&
           has_form(node, &rotation->sin, "sin", FLOAT32, 2, rotation->cos.shape);
}

static void rotate_head(const void *argument, int64_t row) {
    const Job *job = argument;
    const Rotation *rotation = job->rotation;
    int64_t token = row / job->x.leading[2], tokens = job->x.leading[1], pairs = rotation->cos.shape[1];
    /* Only padding can lie outside the table: attention refuses a real token that does. */
    int64_t position = MAX(0, MIN(job->starts[token / tokens] + token % tokens, rotation->cos.shape[0] - 1));
    const float *cos = (const float *)rotation->cos.data + position * pairs;
    const float *sin = (const float *)rotation->sin.data + position * pairs, *x = row_of(&job->x, row);
    float *out = memcpy(row_of(&job->out, row), x, job->x.width * sizeof *x);
    if (!rotation->is_interleaved) rotation->isa->rotate(out, cos, sin, (int)pairs);
    for (int64_t pair = 0; rotation->is_interleaved && pair < pairs; pair++) {
        out[2 * pair] = x[2 * pair] * cos[pair] - x[2 * pair + 1] * sin[pair];
        out[2 * pair + 1] = x[2 * pair + 1] * cos[pair] + x[2 * pair] * sin[pair];
    }
}

static bool plan(Plan *plan, Node *node, const void *settings, void *argument) {
    Job *job = argument;
    const Rotation *rotation = job->rotation = settings;
    if (!read_value(plan, node, rotation->x, &job->x)) return false;
    if (job->x.leading_rank != 3 || job->x.width < 2 * rotation->cos.shape[1]) {
        return fail(node, "x must be [slots, tokens, heads, size], with room for the pairs of cos");
    }
    Tensor starts;
    if (!get_input(node, rotation->starts, "start_position", &starts) ||
        !HAS_FORM(node, &starts, "start_position", INT32, job->x.leading[0], 1)) {
        return false;
    }
    job->starts = starts.data;
    add_phase(plan, (Phase){.work = rotate_head, .job = job, .items = job->x.rows, .by_row = true});
    return make_result(plan, node, &job->x, job->x.width, &job->out);
}

const Kind ROTATE = {"rotate", sizeof(Rotation), sizeof(Job), create, plan, NULL};
