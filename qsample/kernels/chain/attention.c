/* The step: its attributes, its tensors, and what it writes to the caches. */
#include "attention.h"

#include <string.h>

enum {
    TILE = 48,         /* queries in an item: they pass one segment together, while it is in the nearest cache */
    FEW_ITEMS = 32,    /* below this, each segment is an item of its own */
    FEW_QUERIES = 512, /* above this, those items would need too much memory */
};

static bool create_projection(Chain *chain, Node *node, int which, int size, Projection *projection) {
    static const char *const NAMES[][4] = {
        {"query", "query_at", "query_norm", "query_epsilon"},
        {"key", "key_at", "key_norm", "key_epsilon"},
        {"value", "value_at", "value_norm", "value_epsilon"},
    };
    const char *const *names = NAMES[which];
    int64_t count = size;
    *projection = (Projection){
        .operand = (which == QUERY ? operand : optional_operand)(chain, node, names[0]),
        .at = (int)int_attribute(node, names[1], 0, MAX_SIZE, 0),
        .norm = vector_named(chain, node, names[2], &count),
        .epsilon = float_attribute(node, names[3], 0),
    };
    return count == size || fail(node, "%s must have a value for each component of a head", names[2]);
}

static bool create(Chain *chain, Node *node, void *settings) {
    Attention *attention = settings;
    *attention = (Attention){
        .isa = isa_of(chain),
        .heads = (int)int_attribute(node, "heads", 1, 4096, 1),
        .kv_heads = (int)int_attribute(node, "kv_heads", 1, 4096, 1),
        .size = (int)int_attribute(node, "size", 1, MAX_HEAD_SIZE, 1),
        .window = (int)int_attribute(node, "window", 0, MAX_SIZE, 0),
        .is_chunked = int_attribute(node, "chunked", 0, 1, 0),
        .writer = optional_operand(chain, node, "writer"),
        .sees = (int)int_attribute(node, "sees", 0, node->host->is_flat ? 0 : MAX_SIZE, 0),
        .remaining = optional_operand(chain, node, "remaining"),
        .slots = slot_inputs(chain, node),
        .scale = float_attribute(node, "scale", 1),
        .softcap = float_attribute(node, "softcap", 0),
        .angles = optional_operand(chain, node, "angles"),
    };
    int size = attention->size, cos = input_named(chain, node, "cos"), sin = input_named(chain, node, "sin");
    attention->padded_size = (int)round_up(size, GROUP);
    if (attention->heads % attention->kv_heads) return fail(node, "kv_heads must divide heads");
    for (int which = QUERY; which <= VALUE; which++) {
        if (!create_projection(chain, node, which, size, &attention->projections[which])) return false;
    }
    attention->writes = attention->projections[KEY].operand >= 0;
    if (attention->writes != (attention->projections[VALUE].operand >= 0)) return fail(node, "key or value is missing");
    if (attention->writes && attention->writer >= 0) return fail(node, "writer goes with no key");
    if (attention->sees && (attention->writes || attention->window || cos >= 0)) {
        return fail(node, "sees goes with no key, window or rotation");
    }
    if (attention->writer < 0 &&
        !create_caches(chain, node, attention->kv_heads, size, attention->writes, &attention->caches)) {
        return false;
    }
    int64_t sinks = attention->heads;
    attention->sinks = vector_named(chain, node, "sinks", &sinks);
    if (sinks != attention->heads) return fail(node, "sinks must have a value for each head");
    return cos < 0 ||
           (get_constant(node, cos, "cos", &attention->cos) && get_constant(node, sin, "sin", &attention->sin) &&
            HAS_FORM(node, &attention->cos, "cos", FLOAT32, ANY, ANY) &&
            (attention->cos.shape[1] <= size / 2 || fail(node, "cos has more pairs than a head")) &&
            has_form(node, &attention->sin, "sin", FLOAT32, 2, attention->cos.shape));
}

static void read_head(const Job *job, int which, int64_t row, int head, int64_t position, float *out) {
    const Attention *attention = job->attention;
    const Projection *projection = &attention->projections[which];
    int size = attention->size;
    const float *x = row_of(&job->projected[which], row) + projection->at + head * size;
    if (projection->norm) attention->isa->normalize(x, projection->norm, projection->epsilon, size, out);
    else memcpy(out, x, size * sizeof *out);
    if (which == VALUE) return;
    if (attention->angles >= 0) {
        int pairs = (int)job->angles.width / 2;
        attention->isa->rotate(out, row_of(&job->angles, row), row_of(&job->angles, row) + pairs, pairs);
    } else if (attention->cos.data) {
        const float *cos = attention->cos.data, *sin = attention->sin.data;
        int pairs = (int)attention->cos.shape[1];
        attention->isa->rotate(out, cos + position * pairs, sin + position * pairs, pairs);
    }
}

static void prepare_row(const void *argument, int64_t row) {
    const Job *job = argument;
    const Attention *attention = job->attention;
    Run run = run_of(&job->slots, row);
    if (row >= run.first_row + run.count) return;
    int64_t position = run.start + row - run.first_row;
    for (int head = 0; head < attention->heads; head++) {
        read_head(job, QUERY, row, head, position, (float *)row_in(job->queries, row) + head * attention->size);
    }
    float key[MAX_HEAD_SIZE], value[MAX_HEAD_SIZE];
    for (int at = attention->size; at < attention->padded_size; at++) key[at] = value[at] = 0;
    for (int head = 0; attention->writes && head < attention->kv_heads; head++) {
        read_head(job, KEY, row, head, position, key);
        read_head(job, VALUE, row, head, position, value);
        write_caches(attention->isa, &job->caches, run.slot, head, position, key, value);
    }
}

static bool read_operands(Plan *plan, Node *node, Job *job) {
    const Attention *attention = job->attention;
    const Value *query = &job->projected[QUERY];
    for (int which = QUERY; which <= (attention->writes ? VALUE : QUERY); which++) {
        const Projection *projection = &attention->projections[which];
        Value *value = &job->projected[which];
        if (!read_value(plan, node, projection->operand, value)) return false;
        int64_t needed = projection->at + (which == QUERY ? attention->heads : attention->kv_heads) * attention->size;
        if (value->leading_rank != 2 || value->rows != query->rows || value->width < needed) {
            return fail(node, "query, key and value must be [slots, tokens, width], with room for their heads");
        }
    }
    if (attention->angles >= 0) {
        if (!read_beside(plan, node, attention->angles, query, &job->angles)) return false;
        if (job->angles.width > attention->size) return fail(node, "angles has more pairs than a head");
    }
    if (attention->remaining >= 0 && !read_beside(plan, node, attention->remaining, query, &job->remaining)) return false;
    job->slots = (Slots){.runs = query->leading[0], .capacity = query->leading[0], .width = query->leading[1]};
    return attention->sees || read_slots_of(node, attention->slots, query, &job->slots);
}

static bool find_caches(Plan *plan, Node *node, Job *job) {
    const Attention *attention = job->attention;
    if (attention->writer < 0) {
        if (!plan_caches(node, &attention->caches, job->slots.capacity, &job->caches)) return false;
    } else {
        const Job *writer = job_of(plan, attention->writer, &ATTENTION);
        if (!writer || writer->slots.capacity != job->slots.capacity || writer->attention->size != attention->size ||
            writer->attention->kv_heads != attention->kv_heads) {
            return fail(node, "writer must be an attention with the same slots and heads");
        }
        job->caches = writer->caches;
    }
    int64_t capacity = job->caches.capacity;
    if (job->caches.form.is_ring &&
        (!attention->window || capacity % SEGMENT || attention->window + job->slots.width > capacity)) {
        return fail(node, "a ring must be a multiple of %d, with room for a window and the step's tokens", SEGMENT);
    }
    return attention->sees <= capacity || fail(node, "sees is out of range");
}

/* Check that every run has room in the caches, and choose how to share the work out. */
static bool plan_runs(Node *node, Job *job) {
    const Attention *attention = job->attention;
    int64_t segments = attention->sees ? divide_up(attention->sees, SEGMENT) : 1, items = 0;
    job->tile = MAX(1, TILE / (attention->heads / attention->kv_heads));
    for (int64_t index = 0; index < job->slots.runs; index++) {
        Run run = run_at(&job->slots, index);
        items += divide_up(run.count, job->tile) * attention->kv_heads;
        if (!run.count || attention->sees) continue;
        int64_t first = first_seen(attention, run.start), end = (int64_t)run.start + run.count;
        if (run.start < 0 || !has_room(&job->caches, run.slot, first, end) ||
            (attention->cos.data && end > attention->cos.shape[0])) {
            return fail(node, "start_position is out of range");
        }
        segments = MAX(segments, divide_up(end, SEGMENT) - first / SEGMENT);
    }
    job->parts = items < FEW_ITEMS && job->projected[QUERY].rows * attention->heads <= FEW_QUERIES ? segments : 1;
    return true;
}

static bool plan(Plan *plan, Node *node, const void *settings, void *argument) {
    Job *job = argument;
    const Attention *attention = job->attention = settings;
    if (!read_operands(plan, node, job) || !find_caches(plan, node, job) || !plan_runs(node, job)) return false;

    const Value *query = &job->projected[QUERY];
    int64_t rows = query->rows, width = attention->heads * attention->size;
    job->queries = make_scratch(plan, node, rows, width * (int64_t)sizeof(float));
    job->partials = make_scratch(plan, node, rows, attention->heads * job->parts * partial_bytes(attention));
    add_phase(plan, (Phase){.work = prepare_row, .job = job, .items = rows, .by_row = true});
    add_phase(plan, (Phase){.work = attend, .job = job, .items = attention->kv_heads * rows * job->parts});
    add_phase(plan, (Phase){.work = finish_attending, .job = job, .items = rows, .by_row = true});
    return make_result(plan, node, query, width, &job->out);
}

const Kind ATTENTION = {"attention", sizeof(Attention), sizeof(Job), create, plan, NULL, false};
