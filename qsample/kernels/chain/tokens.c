/* What a program knows of its step: each token's id, each token's position, and which tokens are picked for logits. */
#include <string.h>

#include "chain.h"

typedef struct {
    SlotInputs slots;
    int ids;   /* of a padded step: [slots, tokens] */
    int x;     /* what a pick takes rows of */
    int masks; /* of a padded step that may have drafts: an input [slots, how many tokens each run picks] */
} Settings;

typedef struct {
    Slots slots;
    const int32_t *ids;
    Value x, out;
    int64_t picked[2]; /* the leading axes of a padded step's picks */
} Job;

static bool create(Chain *chain, Node *node, void *settings) {
    *(Settings *)settings = (Settings){slot_inputs(chain, node), input_named(chain, node, "input_ids"),
                                       optional_operand(chain, node, "x"), input_named(chain, node, "mask_index")};
    return true;
}

static void write_id(const void *argument, int64_t row) {
    const Job *job = argument;
    *row_of(&job->out, row) = (float)job->ids[row];
}

static void write_position(const void *argument, int64_t row) {
    const Job *job = argument;
    Run run = run_of(&job->slots, row);
    *row_of(&job->out, row) = (float)(run.start + row - run.first_row);
}

static bool plan_column(Plan *plan, Node *node, const Settings *settings, Job *job,
                        void (*work)(const void *, int64_t)) {
    Tensor ids = {0};
    if (node->flat) ids = (Tensor){.data = (void *)node->flat->ids, .shape = node->flat->tokens};
    else if (!get_input(node, settings->ids, "input_ids", &ids) ||
             !HAS_FORM(node, &ids, "input_ids", INT32, ANY, ANY)) {
        return false;
    }
    if (!read_slots(node, settings->slots, ids.shape, &job->slots)) return false;
    job->ids = ids.data;
    Value like = {.rows = ids.shape[0] * ids.shape[1], .leading = ids.shape, .leading_rank = 2};
    add_phase(plan, (Phase){.work = work, .job = job, .items = like.rows, .by_row = true});
    return make_result(plan, node, &like, 1, &job->out);
}

static bool plan_ids(Plan *plan, Node *node, const void *settings, void *job) {
    return plan_column(plan, node, settings, job, write_id);
}

static bool plan_positions(Plan *plan, Node *node, const void *settings, void *job) {
    return plan_column(plan, node, settings, job, write_position);
}

/* A padded run picks its last settled token, then each draft, and then the last of those again. */
static void pick_run(const void *argument, int64_t index) {
    const Job *job = argument;
    Run run = run_at(&job->slots, index);
    int64_t count = job->slots.flat ? run.picks : job->picked[1], to = job->slots.flat ? run.first_pick : index * count;
    int64_t first = run.count - (job->slots.flat ? run.picks : run.drafts + 1);
    for (int64_t each = 0; each < count; each++) {
        int64_t token = MAX(0, MIN(first + each, run.count - 1));
        memcpy(row_of(&job->out, to + each), row_of(&job->x, run.first_row + token), job->x.width * sizeof(float));
    }
}

static bool plan_pick(Plan *plan, Node *node, const void *given, void *argument) {
    const Settings *settings = given;
    Job *job = argument;
    if (!read_value(plan, node, settings->x, &job->x) || !read_slots_of(node, settings->slots, &job->x, &job->slots)) {
        return false;
    }
    job->picked[0] = job->slots.runs;
    job->picked[1] = 1;
    if (!node->flat && settings->masks >= 0) {
        Tensor masks;
        if (!get_input(node, settings->masks, "mask_index", &masks) ||
            !HAS_FORM(node, &masks, "mask_index", INT32, job->slots.runs, ANY)) {
            return false;
        }
        job->picked[1] = masks.shape[1];
    }
    const int64_t *leading = node->flat ? node->flat->picked : job->picked;
    add_phase(plan, (Phase){.work = pick_run, .job = job, .items = job->slots.runs});
    Value like = {.rows = leading[0] * leading[1], .leading = leading, .leading_rank = 2};
    return make_result(plan, node, &like, job->x.width, &job->out);
}

const Kind IDS = {"ids", sizeof(Settings), sizeof(Job), create, plan_ids, NULL, false};
const Kind POSITIONS = {"positions", sizeof(Settings), sizeof(Job), create, plan_positions, NULL, false};
const Kind PICK = {"pick", sizeof(Settings), sizeof(Job), create, plan_pick, NULL, false};
