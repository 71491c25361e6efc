/* The step: its attributes, its tensors, and what it writes to the caches. */
#include "attention.h"

#include <string.h>

static bool create_projection(Chain *chain, Node *node, const char *const *names, int size, Projection *projection) {
    int64_t count = size;
    *projection = (Projection){
        .operand = (names[4] ? optional_operand : operand)(chain, node, names[0]),
        .at = (int)int_attribute(node, names[1], 0, MAX_SIZE, 0),
        .norm = vector_named(chain, node, names[2], &count),
        .epsilon = float_attribute(node, names[3], 0),
    };
    if (count != size) return fail(node, "%s must have a value for each component of a head", names[2]);
    if (!names[4]) return true;
    projection->cache = input_named(chain, node, names[4]);
    if (projection->operand < 0) return true;
    projection->cache_out = output_named(chain, node, names[5]);
    return projection->cache_out >= 0 || fail(node, "%s is missing", names[5]);
}

static bool create(Chain *chain, Node *node, void *settings) {
    static const char *const NAMES[3][6] = {
        {"query", "query_at", "query_norm", "query_epsilon"},
        {"key", "key_at", "key_norm", "key_epsilon", "key_cache", "key_cache_out"},
        {"value", "value_at", "value_norm", "value_epsilon", "value_cache", "value_cache_out"},
    };
    Attention *attention = settings;
    *attention = (Attention){
        .isa = isa_of(chain),
        .heads = (int)int_attribute(node, "heads", 1, 4096, 1),
        .kv_heads = (int)int_attribute(node, "kv_heads", 1, 4096, 1),
        .size = (int)int_attribute(node, "size", 1, MAX_HEAD_SIZE, 1),
        .window = (int)int_attribute(node, "window", 0, MAX_SIZE, 0),
        .is_chunked = int_attribute(node, "chunked", 0, 1, 0),
        .is_ring = int_attribute(node, "ring", 0, 1, 0),
        .sees = (int)int_attribute(node, "sees", 0, MAX_SIZE, 0),
        .slots = slot_inputs(chain, node),
        .scale = float_attribute(node, "scale", 1),
        .softcap = float_attribute(node, "softcap", 0),
    };
    int size = attention->size, cos = input_named(chain, node, "cos"), sin = input_named(chain, node, "sin");
    attention->padded_size = (int)round_up(size, GROUP);
    if (attention->heads % attention->kv_heads) return fail(node, "kv_heads must divide heads");
    for (int which = QUERY; which <= VALUE; which++) {
        if (!create_projection(chain, node, NAMES[which], size, &attention->projections[which])) return false;
    }
    attention->writes = attention->projections[KEY].operand >= 0;
    if (attention->writes != (attention->projections[VALUE].operand >= 0)) return fail(node, "key or value is missing");
    if (attention->sees && (attention->writes || attention->window || cos >= 0)) {
        return fail(node, "sees goes with no key, window or rotation");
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
    if (which != VALUE && attention->cos.data) {
        const float *cos = attention->cos.data, *sin = attention->sin.data;
        int pairs = (int)attention->cos.shape[1];
        attention->isa->rotate(out, cos + position * pairs, sin + position * pairs, pairs);
    }
}

static void prepare_row(const void *argument, int64_t row) {
    const Job *job = argument;
    const Attention *attention = job->attention;
    if (!is_asking(job, row)) return;
    int64_t slot = row / job->slots.width;
    int64_t position = attention->sees ? 0 : job->slots.starts[slot] + row % job->slots.width;
    for (int head = 0; head < attention->heads; head++) {
        read_head(job, QUERY, row, head, position, (float *)row_in(job->queries, row) + head * attention->size);
    }
    for (int head = 0; attention->writes && head < attention->kv_heads; head++) {
        float key[MAX_HEAD_SIZE], *keys = keys_of(job, slot, head, position);
        read_head(job, KEY, row, head, position, key);
        for (int at = 0; at < attention->size; at++) keys[at * GROUP] = key[at];
        read_head(job, VALUE, row, head, position, values_of(job, slot, head, position));
    }
}

static bool plan_caches(Node *node, Job *job, int64_t slots) {
    const Attention *attention = job->attention;
    const Projection *of = attention->projections;
    Tensor keys, values;
    if (!get_input(node, of[KEY].cache, "key_cache", &keys) ||
        !get_input(node, of[VALUE].cache, "value_cache", &values) ||
        !HAS_FORM(node, &keys, "key_cache", FLOAT32, slots, attention->kv_heads, ANY, attention->size, GROUP)) {
        return false;
    }
    job->capacity = keys.shape[2] * GROUP;
    if (!HAS_FORM(node, &values, "value_cache", FLOAT32, slots, attention->kv_heads, job->capacity,
                  attention->padded_size)) {
        return false;
    }
    if (attention->is_ring &&
        (!attention->window || job->capacity % SEGMENT || attention->window + job->slots.width > job->capacity)) {
        return fail(node, "a ring must be a multiple of %d, with room for a window and the step's tokens", SEGMENT);
    }
    job->keys = attention->writes ? writable(node, &keys, of[KEY].cache_out) : keys.data;
    job->values = attention->writes ? writable(node, &values, of[VALUE].cache_out) : values.data;
    return job->keys && job->values;
}

/* Returns the most segments that a slot's tokens see, or 0 on failure. */
static int64_t plan_rows(Node *node, const Job *job) {
    const Attention *attention = job->attention;
    if (attention->sees > job->capacity) return fail(node, "sees is out of range");
    if (attention->sees) return divide_up(attention->sees, SEGMENT);
    int64_t most = 1, room = attention->is_ring ? MAX_SIZE : job->capacity;
    if (attention->cos.data) room = MIN(room, attention->cos.shape[0]);
    for (int64_t slot = 0; slot < job->slots.count; slot++) {
        int64_t start = job->slots.starts[slot], count = job->slots.counts[slot];
        if (!count) continue;
        if (start < 0 || start + count > room) return fail(node, "start_position is out of range");
        most = MAX(most, divide_up(start + count, SEGMENT) - first_seen(attention, start) / SEGMENT);
    }
    return most;
}

static bool plan(Plan *plan, Node *node, const void *settings, void *argument) {
    Job *job = argument;
    const Attention *attention = job->attention = settings;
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
    int64_t slots = query->leading[0], rows = query->rows, width = attention->heads * attention->size, segments;
    job->slots = (Slots){.count = slots, .width = query->leading[1]};
    if (!attention->sees && !read_slots(node, attention->slots, query, &job->slots)) return false;
    if (!plan_caches(node, job, slots) || !(segments = plan_rows(node, job))) return false;

    job->tiles = divide_up(job->slots.width * attention->heads / attention->kv_heads, TILE);
    int64_t items = slots * attention->kv_heads * job->tiles;
    job->parts = items < FEW_ITEMS ? segments : 1;
    job->queries = make_scratch(plan, node, rows, width * (int64_t)sizeof(float));
    job->partials = make_scratch(plan, node, rows, attention->heads * job->parts * partial_bytes(attention));
    add_phase(plan, (Phase){.work = prepare_row, .job = job, .items = rows, .by_row = true});
    add_phase(plan, (Phase){.work = attend, .job = job, .items = items * job->parts});
    add_phase(plan, (Phase){.work = finish_attending, .job = job, .items = rows, .by_row = true});
    return make_result(plan, node, query, width, &job->out);
}

const Kind ATTENTION = {"attention", sizeof(Attention), sizeof(Job), create, plan, NULL};
