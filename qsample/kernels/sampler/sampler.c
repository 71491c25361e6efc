/* The operator: its tensors, each slot's history, and the drafts. */
#include "sampler.h"

#include <stdlib.h>
#include <string.h>

#include "../slots.h"
#include "../team.h"

/* The inputs in their order. A width that is not a number is that of the first input to have it. */
enum { VOCAB = -2, SEQUENCE = -3, POSITIONS = -4, STOPS = -5, BIASES = -6 };
#define PER_SLOT(X)                              \
    X(input_ids, int32_t, INT32, SEQUENCE)       \
    X(start_position, int32_t, INT32, 1)         \
    X(num_tokens, int32_t, INT32, 1)             \
    X(prompt_length, int32_t, INT32, 1)          \
    X(reset, uint8_t, BOOL, 1)                   \
    X(seed, int32_t, INT32, 8)                   \
    X(temperature, float, FLOAT32, 1)            \
    X(top_k, int32_t, INT32, 1)                  \
    X(top_p, float, FLOAT32, 1)                  \
    X(min_p, float, FLOAT32, 1)                  \
    X(repetition_penalty, float, FLOAT32, 1)     \
    X(presence_penalty, float, FLOAT32, 1)       \
    X(frequency_penalty, float, FLOAT32, 1)      \
    X(min_tokens, int32_t, INT32, 1)             \
    X(logprobs, uint8_t, BOOL, 1)                \
    X(stop_token_ids, int32_t, INT32, STOPS)     \
    X(logit_bias_ids, int32_t, INT32, BIASES)    \
    X(logit_bias_values, float, FLOAT32, BIASES) \
    X(mask_index, int32_t, INT32, POSITIONS)     \
    X(repetition_state, uint8_t, BOOL, VOCAB)    \
    X(presence_state, uint8_t, BOOL, VOCAB)      \
    X(frequency_state, int32_t, INT32, VOCAB)
enum { KEY_TABLE, ROUND_TABLE, LOGITS, TOKEN_MASKS, FIRST_PER_SLOT }; /* and last, if it speculates, num_drafts */
enum { START_POSITION = FIRST_PER_SLOT + 1, NUM_TOKENS };

enum { TOKENS, STATUS, TOKEN_LOGPROBS, TOP_IDS, TOP_LOGPROBS_OUT, FIRST_STATE, NUM_ACCEPTED = FIRST_STATE + 3, PROBS };
static const int OUTPUT_TYPES[] = {INT32, INT32, FLOAT32, INT32, FLOAT32, BOOL, BOOL, INT32, INT32, FLOAT32};

typedef struct {
    const Isa *isa;
    Team team;
    Tensor key_table, round_table;
    int inputs, num_valid, max_top_k, ahead;
    bool returns_probs;
} Sampler;

typedef struct {
    const Sampler *sampler;
    Slots slots;
    int64_t capacity, sizes[-BIASES + 1];
#define FIELD(name, type, ...) const type *name;
    PER_SLOT(FIELD)
    const float *logits;
    const uint8_t *token_masks;

    History history;
    int32_t *tokens, *status, *top_ids, *num_accepted;
    float *token_logprobs, *top_logprobs, *probs;
} Job;

static int64_t size_of(const Job *job, int axis) { return job->sizes[-axis]; }

static void *create(Node *node) {
    Sampler *sampler = allocate(node, 1, sizeof *sampler);
    if (!sampler) return NULL;
    team_init(&sampler->team);
    sampler->isa = choose_isa(node);
    sampler->inputs = node->inputs;
    sampler->returns_probs = node->outputs > PROBS;
    sampler->num_valid = (int)int_attribute(node, "num_valid", 1, OFF, 1);
    sampler->max_top_k = (int)int_attribute(node, "max_top_k", 1, 1 << 16, 1);
    sampler->ahead = (int)int_attribute(node, "ahead", 0, 1, 0);
    if (get_constant(node, KEY_TABLE, "key_table", &sampler->key_table) &&
        get_constant(node, ROUND_TABLE, "round_table", &sampler->round_table)) {
        HAS_FORM(node, &sampler->key_table, "key_table", UINT16, KEY_BYTES * 256, ROUNDS);
        HAS_FORM(node, &sampler->round_table, "round_table", UINT16, LIMB);
    }
    return sampler;
}

static Filters filters_of(const Job *job, int64_t slot) {
    float temperature = job->temperature[slot], top_p = job->top_p[slot];
    int top_k = job->top_k[slot];
    bool greedy = temperature <= 0 || top_k == 1 || top_p <= 0;
    top_k = top_k > 0 && top_k < job->sampler->num_valid ? MIN(top_k, job->sampler->max_top_k) : OFF;
    return (Filters){greedy, MAX(temperature, 1.2e-38f), top_p < 1 && !greedy ? top_p : 2, job->min_p[slot],
                     greedy ? 1 : top_k};
}

/* `at` counts through runs and positions, and `row` through the logits. */
static int sample_at(const Job *job, int64_t slot, int64_t at, int64_t row, History history, int64_t position) {
    const Sampler *sampler = job->sampler;
    int64_t vocab = size_of(job, VOCAB), biases = size_of(job, BIASES), stops = size_of(job, STOPS);
    int64_t generated = position - job->prompt_length[slot];
    Penalties penalties = {
        .history = history,
        .repetition = job->repetition_penalty[slot],
        .presence = job->presence_penalty[slot],
        .frequency = job->frequency_penalty[slot],
        .bias_ids = job->logit_bias_ids + slot * biases,
        .bias_values = job->logit_bias_values + slot * biases,
        .biases = biases,
        .stop_ids = job->stop_token_ids + slot * stops,
        .stops = generated < job->min_tokens[slot] ? stops : 0,
        .mask = job->mask_index[at] < 0 ? NULL : job->token_masks + job->mask_index[at] * vocab,
    };
    uint32_t keyed = (uint32_t)(position + sampler->ahead);
    Problem problem = {
        .isa = sampler->isa,
        .logits = job->logits + row * vocab,
        .vocab = vocab,
        .num_valid = sampler->num_valid,
        .generated = generated,
        .penalties = penalties,
        .filters = filters_of(job, slot),
        .noise = noise_at(sampler->key_table.data, sampler->round_table.data, job->seed + slot * 8, keyed),
    };
    Outputs outputs = {
        .token = job->tokens + at,
        .top_ids = job->top_ids + at * TOP_LOGPROBS,
        .token_logprob = job->logprobs[slot] ? job->token_logprobs + at : NULL,
        .top_logprobs = job->top_logprobs + at * TOP_LOGPROBS,
        .probs = job->probs ? job->probs + at * vocab : NULL,
    };
    return draw(&problem, &outputs);
}

static void record(History history, int64_t vocab, int32_t id, bool is_output) {
    if (id < 0 || id >= vocab) return;
    history.repetition[id] = true;
    history.frequency[id] = (int32_t)((uint32_t)history.frequency[id] + is_output);
    history.presence[id] = history.frequency[id] > 0;
}

/* Nothing is written if the two are one buffer, unless the slot starts anew. */
static void carry(void *to, const void *from, size_t bytes, bool resets) {
    if (resets) memset(to, 0, bytes);
    else if (to != from) memcpy(to, from, bytes);
}

static void sample_run(const void *argument, int64_t index) {
    const Job *job = argument;
    Run run = run_at(&job->slots, index);
    int64_t slot = run.slot, vocab = size_of(job, VOCAB), positions = size_of(job, POSITIONS), row = slot * vocab;
    History history = {job->history.repetition + row, job->history.presence + row, job->history.frequency + row};
    carry(history.repetition, job->repetition_state + row, vocab, job->reset[slot]);
    carry(history.presence, job->presence_state + row, vocab, job->reset[slot]);
    carry(history.frequency, job->frequency_state + row, vocab * sizeof(int32_t), job->reset[slot]);

    const int32_t *ids = job->input_ids + run.first_row;
    int drafts = run.drafts, settled = run.count - drafts;
    int64_t position = run.start;
    for (int column = 0; column < settled; column++) {
        record(history, vocab, ids[column], position++ >= job->prompt_length[slot]);
    }
    if (!settled || position < job->prompt_length[slot] || (job->slots.flat && !run.picks)) return;
    int64_t first_logits = job->slots.flat ? run.first_pick + run.picks - drafts - 1 : index * positions;

    /* A draft that equals the token drawn is the next position's history. */
    for (int step = 0; step < positions; step++) {
        int64_t at = index * positions + step;
        job->status[at] = sample_at(job, slot, at, first_logits + step, history, position + step);
        if (job->status[at] != OK || step == drafts || job->tokens[at] != ids[settled + step]) return;
        record(history, vocab, job->tokens[at], true);
        job->num_accepted[index]++;
    }
}

static const void *read_per_slot(Node *node, Job *job, int index, const char *name, int type, int64_t width) {
    Tensor tensor;
    if (has_failed(node) || !get_input(node, index, name, &tensor)) return NULL;
    if (width < 0 && !job->sizes[-width]) job->sizes[-width] = tensor.shape[tensor.rank - 1];
    int64_t size = width < 0 ? job->sizes[-width] : width;
    return HAS_FORM(node, &tensor, name, type, job->capacity, size) ? tensor.data : NULL;
}

/* A flat step has logits [1, picked tokens, V], and none at all if no token is picked. */
static bool read_logits(Node *node, Job *job) {
    const FlatStep *flat = node->flat;
    Tensor logits;
    job->capacity = flat ? flat->slots : 0;
    if (flat && !flat->picked[1]) return true;
    if (!get_input(node, LOGITS, "logits", &logits) ||
        !HAS_FORM(node, &logits, "logits", FLOAT32, flat ? 1 : ANY, flat ? flat->picked[1] : ANY, ANY)) {
        return false;
    }
    job->logits = logits.data;
    job->sizes[-VOCAB] = logits.shape[2];
    if (!flat) {
        job->capacity = logits.shape[0];
        job->sizes[-POSITIONS] = logits.shape[1];
    }
    return logits.shape[2] >= job->sampler->num_valid || fail(node, "logits are narrower than num_valid");
}

static bool read_inputs(Node *node, Job *job) {
    if (!read_logits(node, job)) return false;
    int index = FIRST_PER_SLOT;
#define READ(name, c_type, type, width) job->name = read_per_slot(node, job, index++, #name, type, width);
    PER_SLOT(READ)
    Tensor masks;
    SlotInputs inputs = {START_POSITION, NUM_TOKENS, index < job->sampler->inputs ? index : -1};
    const int64_t padded[] = {job->capacity, size_of(job, SEQUENCE)};
    if (has_failed(node) || !read_slots(node, inputs, node->flat ? node->flat->tokens : padded, &job->slots) ||
        !get_input(node, TOKEN_MASKS, "token_masks", &masks) ||
        !HAS_FORM(node, &masks, "token_masks", BOOL, ANY, size_of(job, VOCAB))) {
        return false;
    }
    job->token_masks = masks.data;
    if (node->flat) job->input_ids = node->flat->ids;
    for (int64_t at = 0; at < job->slots.runs * size_of(job, POSITIONS); at++) {
        if (job->mask_index[at] >= masks.shape[0]) return fail(node, "mask_index is out of range");
    }
    return true;
}

/* Of a type of four bytes. */
static void *zeros(Node *node, int index, int rank, const int64_t *shape) {
    void *data = make_output(node, index, rank, shape);
    if (data) memset(data, 0, shape[0] * shape[1] * (rank > 2 ? shape[2] : 1) * 4);
    return data;
}

static bool make_outputs(Node *node, Job *job) {
    int64_t runs = job->slots.runs, positions = size_of(job, POSITIONS), vocab = size_of(job, VOCAB);
    const int64_t top[] = {runs, positions, TOP_LOGPROBS}, state[] = {job->capacity, vocab};
    job->tokens = make_output(node, TOKENS, 2, top);
    job->status = make_output(node, STATUS, 2, top);
    job->token_logprobs = zeros(node, TOKEN_LOGPROBS, 2, top);
    job->top_ids = zeros(node, TOP_IDS, 3, top);
    job->top_logprobs = zeros(node, TOP_LOGPROBS_OUT, 3, top);
    job->history.repetition = make_output(node, FIRST_STATE, 2, state);
    job->history.presence = make_output(node, FIRST_STATE + 1, 2, state);
    job->history.frequency = make_output(node, FIRST_STATE + 2, 2, state);
    job->num_accepted = zeros(node, NUM_ACCEPTED, 2, (int64_t[]){runs, 1});
    if (job->sampler->returns_probs) job->probs = zeros(node, PROBS, 3, (int64_t[]){runs, positions, vocab});
    if (has_failed(node)) return false;
    for (int64_t at = 0; at < runs * positions; at++) {
        job->tokens[at] = -1;
        job->status[at] = IDLE;
    }
    return true;
}

static bool run(void *kernel, Node *node) {
    Sampler *sampler = kernel;
    Job job = {.sampler = sampler};
    if (!read_inputs(node, &job) || !make_outputs(node, &job)) return false;
    if (!team_run(&sampler->team, node, &(Phase){.work = sample_run, .job = &job, .items = job.slots.runs}, 1)) {
        return false;
    }
    for (int64_t at = 0; at < job.slots.runs * size_of(&job, POSITIONS); at++) {
        if (job.status[at] == NO_MEMORY) return fail(node, "out of memory");
    }
    return true;
}

const Operator SAMPLER = {"Sampler", OUTPUT_TYPES, LENGTH(OUTPUT_TYPES), 1, create, run, free};
