/* The operator: its tensors, each slot's history, and the drafts. */
#include "sampler.h"

#include <stdlib.h>
#include <string.h>

#include "../slots.h"
#include "../team.h"

/* The inputs in their order. A width that is not a number is that of the first input to have it. */
enum { VOCAB = -2, SEQUENCE = -3, POSITIONS = -4, STOPS = -5, BIASES = -6, REMEMBERED = -7 };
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
/* The inputs of the built-in processors. A node may have any, at the index that its attribute of that name gives. */
#define OPTIONAL(X)                          \
    X(repeat_last_n, int32_t, INT32, 1)      \
    X(dry_multiplier, float, FLOAT32, 1)     \
    X(dry_base, float, FLOAT32, 1)           \
    X(dry_allowed_length, int32_t, INT32, 1) \
    X(dry_penalty_last_n, int32_t, INT32, 1) \
    X(dry_breakers, uint8_t, BOOL, VOCAB)    \
    X(dry_start, int32_t, INT32, 1)          \
    X(top_n_sigma, float, FLOAT32, 1)        \
    X(typical_p, float, FLOAT32, 1)          \
    X(xtc_probability, float, FLOAT32, 1)    \
    X(xtc_threshold, float, FLOAT32, 1)      \
    X(token_state, int32_t, INT32, REMEMBERED)
enum { KEY_TABLE, ROUND_TABLE, LOGITS, TOKEN_MASKS, FIRST_PER_SLOT }; /* then, if it speculates, num_drafts */
enum { START_POSITION = FIRST_PER_SLOT + 1, NUM_TOKENS };

enum { TOKENS, STATUS, TOKEN_LOGPROBS, TOP_IDS, TOP_LOGPROBS_OUT, FIRST_STATE, NUM_ACCEPTED = FIRST_STATE + 3, PROBS };
enum { TOKEN_STATE_OUT = PROBS + 1 };
static const int OUTPUT_TYPES[] = {INT32, INT32, FLOAT32, INT32, FLOAT32, BOOL, BOOL, INT32, INT32, FLOAT32, INT32};

typedef struct {
    const Isa *isa;
    Team team;
    Tensor key_table, round_table;
    int inputs /* before the optional ones */, num_valid, max_top_k, ahead;
#define INDEX(name, ...) int name;
    OPTIONAL(INDEX)
    int processed; /* the logits after the user's processors. Like those above, it is -1 if the node lacks it */
    bool returns_probs;
} Sampler;

typedef struct {
    const Sampler *sampler;
    Slots slots;
    int64_t capacity, sizes[-REMEMBERED + 1];
#define FIELD(name, type, ...) const type *name;
    PER_SLOT(FIELD)
    OPTIONAL(FIELD)
    const float *logits, *processed;
    const uint8_t *token_masks;

    History history;
    int32_t *ring, *tokens, *status, *top_ids, *num_accepted;
    float *token_logprobs, *top_logprobs, *probs;
} Job;

static int64_t size_of(const Job *job, int axis) { return job->sizes[-axis]; }

static int optional_input(Node *node, Sampler *sampler, const char *name) {
    int index = (int)int_attribute(node, name, FIRST_PER_SLOT, node->inputs - 1, -1);
    if (index >= 0) sampler->inputs = MIN(sampler->inputs, index);
    return index;
}

static void *create(Node *node) {
    Sampler *sampler = allocate(node, 1, sizeof *sampler);
    if (!sampler) return NULL;
    team_init(&sampler->team);
    sampler->isa = choose_isa(node);
    sampler->inputs = node->inputs;
#define FIND(name, ...) sampler->name = optional_input(node, sampler, #name);
    OPTIONAL(FIND)
    FIND(processed)
    sampler->returns_probs = node->outputs > PROBS && int_attribute(node, "probs", 0, 1, 1);
    if (sampler->token_state >= 0 && node->outputs <= TOKEN_STATE_OUT) fail(node, "token_state has no output");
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

static Filters filters_of(const Job *job, int64_t slot, float temperature) {
    float top_p = job->top_p[slot];
    int top_k = job->top_k[slot];
    bool greedy = temperature <= 0 || top_k == 1 || top_p <= 0;
    top_k = top_k > 0 && top_k < job->sampler->num_valid ? MIN(top_k, job->sampler->max_top_k) : OFF;
    return (Filters){greedy, MAX(temperature, 1.2e-38f), top_p < 1 && !greedy ? top_p : 2, job->min_p[slot],
                     greedy ? 1 : top_k};
}

#define SETTING(name, neutral) (job->name ? job->name[slot] : neutral)

static Dry dry_of(const Job *job, int64_t slot) {
    int64_t last_n = SETTING(dry_penalty_last_n, -1);
    float base = SETTING(dry_base, 1), multiplier = SETTING(dry_multiplier, 0);
    return (Dry){multiplier > 0 && base >= 1 && last_n ? multiplier : 0, base, MAX(SETTING(dry_allowed_length, 0), 0),
                 last_n < 0 ? MAX_SIZE : last_n, SETTING(dry_start, 0),
                 job->dry_breakers ? job->dry_breakers + slot * size_of(job, VOCAB) : NULL};
}

static BuiltIn built_in_of(const Job *job, int64_t slot, const Penalties *by, Past past) {
    float temperature = job->temperature[slot];
    BuiltIn own = {
        .past = past,
        .last_n = by->repetition != 1 || by->presence != 0 || by->frequency != 0 ? SETTING(repeat_last_n, -1) : -1,
        .dry = dry_of(job, slot),
        .sigmas = SETTING(top_n_sigma, 0),
        .typical_p = temperature > 0 ? SETTING(typical_p, 1) : 1,
        .xtc_probability = SETTING(xtc_threshold, 1) <= 0.5f ? SETTING(xtc_probability, 0) : 0,
        .xtc_threshold = SETTING(xtc_threshold, 1),
        .filters = filters_of(job, slot, temperature > 0 ? temperature : 1),
    };
    own.cuts = !own.filters.greedy && (own.typical_p < 1 || own.xtc_probability > 0);
    own.is_on = own.cuts || own.last_n >= 0 || own.dry.multiplier > 0 || own.sigmas > 0;
    return own;
}

/* A slot's state, which goes on from one step to the next. */
typedef struct {
    History history;
    int32_t *ring; /* or NULL */
} Seen;

/* `at` counts through runs and positions, and `row` through the logits. */
static int sample_at(const Job *job, int64_t slot, int64_t at, int64_t row, Seen seen, int64_t position) {
    const Sampler *sampler = job->sampler;
    int64_t vocab = size_of(job, VOCAB), biases = size_of(job, BIASES), stops = size_of(job, STOPS);
    int64_t generated = position - job->prompt_length[slot];
    Penalties penalties = {
        .history = seen.history,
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
        .raw = job->logits + row * vocab,
        .logits = (job->processed ? job->processed : job->logits) + row * vocab,
        .vocab = vocab,
        .num_valid = sampler->num_valid,
        .generated = generated,
        .penalties = penalties,
        .filters = filters_of(job, slot, job->temperature[slot]),
        .noise = noise_at(sampler->key_table.data, sampler->round_table.data, job->seed + slot * 8, keyed),
        .built_in = built_in_of(job, slot, &penalties, (Past){seen.ring, size_of(job, REMEMBERED), position}),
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

static void record(const Job *job, Seen seen, int32_t id, int64_t position, bool is_output) {
    History history = seen.history;
    if (seen.ring && position >= 0) seen.ring[position % size_of(job, REMEMBERED)] = id;
    if (id < 0 || id >= size_of(job, VOCAB)) return;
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
    int64_t length = size_of(job, REMEMBERED);
    Seen seen = {history, job->ring ? job->ring + slot * length : NULL};
    if (seen.ring) carry(seen.ring, job->token_state + slot * length, length * sizeof(int32_t), false);

    const int32_t *ids = job->input_ids + run.first_row;
    int drafts = run.drafts, settled = run.count - drafts;
    int64_t position = run.start;
    for (int column = 0; column < settled; column++, position++) {
        record(job, seen, ids[column], position, position >= job->prompt_length[slot]);
    }
    if (!settled || position < job->prompt_length[slot] || (job->slots.flat && !run.picks)) return;
    int64_t first_logits = job->slots.flat ? run.first_pick + run.picks - drafts - 1 : index * positions;

    /* A draft that equals the token drawn is the next position's history. */
    for (int step = 0; step < positions; step++) {
        int64_t at = index * positions + step;
        job->status[at] = sample_at(job, slot, at, first_logits + step, seen, position + step);
        if (job->status[at] != OK || step == drafts || job->tokens[at] != ids[settled + step]) return;
        record(job, seen, job->tokens[at], position + step, true);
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
    Tensor processed;
    if (job->sampler->processed >= 0) {
        if (!get_input(node, job->sampler->processed, "processed", &processed) ||
            !has_form(node, &processed, "processed", FLOAT32, logits.rank, logits.shape)) {
            return false;
        }
        job->processed = processed.data;
    }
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
#define READ_IF_THERE(name, c_type, type, width) \
    if (job->sampler->name >= 0) job->name = read_per_slot(node, job, job->sampler->name, #name, type, width);
    OPTIONAL(READ_IF_THERE)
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
    const int64_t ring[] = {job->capacity, size_of(job, REMEMBERED)};
    if (job->token_state) job->ring = make_output(node, TOKEN_STATE_OUT, 2, ring);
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

const Operator SAMPLER = {"Sampler", OUTPUT_TYPES, LENGTH(OUTPUT_TYPES), 2, create, run, free};
