#include "scorer.h"

#include <math.h>
#include <stdlib.h>

#include "../slots.h"
#include "../team.h"
#include "sampler.h"

enum { LOGITS, TARGET_IDS };
enum { TARGET_LOGPROBS, SCORED_IDS, SCORED_LOGPROBS };
static const int OUTPUT_TYPES[] = {FLOAT32, INT32, FLOAT32};

typedef struct {
    const Isa *isa;
    Team team;
    int num_valid;
} Scorer;

typedef struct {
    const Scorer *scorer;
    int64_t vocab;
    const float *logits;
    const int32_t *target_ids;
    float *target_logprobs, *scored_logprobs;
    int32_t *scored_ids;
} Job;

static void *create(Node *node) {
    Scorer *scorer = allocate(node, 1, sizeof *scorer);
    if (!scorer) return NULL;
    team_init(&scorer->team);
    scorer->isa = choose_isa(node);
    scorer->num_valid = (int)int_attribute(node, "num_valid", 1, OFF, 1);
    return scorer;
}

/* `at` counts through slots and positions. Logits that the sampler would refuse give the target NaN. */
static void score_at(const void *argument, int64_t at) {
    const Job *job = argument;
    const Scorer *scorer = job->scorer;
    const float *logits = job->logits + at * job->vocab;
    if (job->target_ids[at] < 0) return; /* a flat step picked this token only to sample after it */
    Ranked best[2 * TOP_ROOM(TOP_LOGPROBS)];
    int count = MIN(TOP_LOGPROBS, scorer->num_valid);
    if (!find_top(scorer->isa, logits, scorer->num_valid, count, best) || !isfinite(value_of(best[0]))) count = 0;

    float normaliser = count ? log_normaliser(scorer->isa, logits, job->vocab, value_of(best[0])) : NAN;
    job->target_logprobs[at] = logits[job->target_ids[at]] - normaliser;
    for (int64_t index = 0, to = at * TOP_LOGPROBS; index < TOP_LOGPROBS; index++, to++) {
        job->scored_ids[to] = index < count ? id_of(best[index]) : -1;
        job->scored_logprobs[to] = index < count ? value_of(best[index]) - normaliser : -INFINITY;
    }
}

static bool run(void *kernel, Node *node) {
    Scorer *scorer = kernel;
    Tensor logits, targets;
    if (!get_input(node, LOGITS, "logits", &logits) || !HAS_FORM(node, &logits, "logits", FLOAT32, ANY, ANY, ANY) ||
        !get_input(node, TARGET_IDS, "target_ids", &targets) ||
        !HAS_FORM(node, &targets, "target_ids", INT32, logits.shape[0], logits.shape[1])) {
        return false;
    }
    Job job = {.scorer = scorer, .vocab = logits.shape[2], .logits = logits.data, .target_ids = targets.data};
    if (job.vocab < scorer->num_valid) return fail(node, "logits are narrower than num_valid");
    for (int64_t at = 0; at < targets.count; at++) {
        int32_t id = job.target_ids[at];
        if ((id < 0 && !node->flat) || id >= job.vocab) return fail(node, "target_ids is out of range");
    }

    const int64_t shape[] = {logits.shape[0], logits.shape[1], TOP_LOGPROBS};
    job.target_logprobs = make_output(node, TARGET_LOGPROBS, 2, shape);
    job.scored_ids = make_output(node, SCORED_IDS, 3, shape);
    job.scored_logprobs = make_output(node, SCORED_LOGPROBS, 3, shape);
    if (has_failed(node)) return false;
    return team_run(&scorer->team, node, &(Phase){.work = score_at, .job = &job, .items = targets.count}, 1);
}

const Operator SCORER = {"Scorer", OUTPUT_TYPES, LENGTH(OUTPUT_TYPES), 0, create, run, free};
