/* Rotary embedding, where attention cannot take it in.
 *
 * With the operand `angles`, a row of x is a token's heads, each of `size`.
 * With tables, x is [slots, tokens, heads, size]. */
#include <string.h>

#include "chain.h"

typedef struct {
    const Isa *isa;
    int x, angles, size, starts;
    bool is_interleaved;
    Tensor cos, sin; /* [positions, pairs] */
} Rotation;

typedef struct {
    const Rotation *rotation;
    const int32_t *starts;
    Value x, angles, out;
} Job;

static bool create(Chain *chain, Node *node, void *settings) {
    Rotation *rotation = settings;
    rotation->isa = isa_of(chain);
    rotation->x = operand(chain, node, "x");
    rotation->starts = input_named(chain, node, "start_position");
    rotation->is_interleaved = int_attribute(node, "interleaved", 0, 1, 0);
    rotation->angles = optional_operand(chain, node, "angles");
    rotation->size = (int)int_attribute(node, "size", 1, MAX_SIZE, 1);
    if (rotation->angles >= 0) return true;
    return get_constant(node, input_named(chain, node, "cos"), "cos", &rotation->cos) &&
           get_constant(node, input_named(chain, node, "sin"), "sin", &rotation->sin) &&
           HAS_FORM(node, &rotation->cos, "cos", FLOAT32, ANY, ANY) &&
           has_form(node, &rotation->sin, "sin", FLOAT32, 2, rotation->cos.shape);
}

static void turn(const Rotation *rotation, const float *x, int64_t size, const float *cos, const float *sin,
                 int64_t pairs, float *out) {
    memcpy(out, x, size * sizeof *x);
    if (!rotation->is_interleaved) rotation->isa->rotate(out, cos, sin, (int)pairs);
    for (int64_t pair = 0; rotation->is_interleaved && pair < pairs; pair++) {
        out[2 * pair] = x[2 * pair] * cos[pair] - x[2 * pair + 1] * sin[pair];
        out[2 * pair + 1] = x[2 * pair + 1] * cos[pair] + x[2 * pair] * sin[pair];
    }
}

static void rotate_token(const void *argument, int64_t row) {
    const Job *job = argument;
    const float *cos = row_of(&job->angles, row);
    int64_t pairs = job->angles.width / 2, size = job->rotation->size;
    for (int64_t at = 0; at < job->x.width; at += size) {
        turn(job->rotation, row_of(&job->x, row) + at, size, cos, cos + pairs, pairs, row_of(&job->out, row) + at);
    }
}

static void rotate_head(const void *argument, int64_t row) {
    const Job *job = argument;
    const Rotation *rotation = job->rotation;
    int64_t token = row / job->x.leading[2], tokens = job->x.leading[1], pairs = rotation->cos.shape[1];
    /* Only padding can lie outside the table: attention refuses a real token that does. */
    int64_t position = MAX(0, MIN(job->starts[token / tokens] + token % tokens, rotation->cos.shape[0] - 1));
    const float *cos = (const float *)rotation->cos.data + position * pairs;
    const float *sin = (const float *)rotation->sin.data + position * pairs;
    turn(rotation, row_of(&job->x, row), job->x.width, cos, sin, pairs, row_of(&job->out, row));
}

static bool plan(Plan *plan, Node *node, const void *settings, void *argument) {
    Job *job = argument;
    const Rotation *rotation = job->rotation = settings;
    if (!read_value(plan, node, rotation->x, &job->x)) return false;
    if (rotation->angles >= 0) {
        if (!read_beside(plan, node, rotation->angles, &job->x, &job->angles)) return false;
        if (job->x.width % rotation->size || job->angles.width > rotation->size) {
            return fail(node, "x must be whole heads, with room for the pairs of angles");
        }
        add_phase(plan, (Phase){.work = rotate_token, .job = job, .items = job->x.rows, .by_row = true});
        return make_result(plan, node, &job->x, job->x.width, &job->out);
    }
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

const Kind ROTATE = {"rotate", sizeof(Rotation), sizeof(Job), create, plan, NULL, false};
