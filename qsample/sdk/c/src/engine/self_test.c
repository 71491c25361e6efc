/* Run a bundle's self-test in the first slot: a few steps, and the tokens that most of them must give. */
#include "model.h"

#define SELF_TEST "self_test.json"
enum { MOST_STEPS = 64 };

static bool does_not_fit(const Bundle *bundle, const char *what, qsample_error *error) {
    return damaged(bundle, error, SELF_TEST " does not fit the model, in %.60s", what);
}

/* Put a step's inputs in the slot, and its tokens in `ids`, which has room for MAX_CHUNK. */
static bool load_step(Backend *backend, const Bundle *bundle, const cJSON *inputs, int32_t *ids, Chunk *chunk,
                      qsample_error *error) {
    set_neutral(&backend->rows, 0);
    FOR_EACH(id, member(inputs, "input_ids")) {
        if (chunk->count == backend->max_chunk) return does_not_fit(bundle, "input_ids", error);
        ids[chunk->count] = (int32_t)as_integer(id, 0, bundle->vocab_size - 1, -1);
        if (ids[chunk->count++] < 0) return does_not_fit(bundle, "input_ids", error);
    }
    if (!chunk->count) return does_not_fit(bundle, "input_ids", error);
    FOR_EACH(values, inputs) {
        Column *column = column_named(&backend->rows, values->string);
        int64_t index = 0;
        if (!strcmp(values->string, "input_ids")) continue;
        if (!column || cJSON_GetArraySize(values) > column->width) return does_not_fit(bundle, values->string, error);
        FOR_EACH(value, values) set_cell(column, 0, index++, value->valuedouble);
    }
    set_input(&backend->rows, "start_position", 0, chunk->start);
    set_input(&backend->rows, "num_tokens", 0, chunk->count);
    set_input(&backend->rows, "mask_index", 0, -1);
    return true;
}

static bool run_steps(Backend *backend, const Bundle *bundle, const cJSON *test, qsample_error *error) {
    int64_t count = cJSON_GetArraySize(member(test, "steps"));
    int64_t needed = as_integer(member(test, "min_matches"), 0, count, -1), misses = 0;
    int32_t ids[MAX_CHUNK], start = 0;
    if (count > MOST_STEPS || needed < 0) return does_not_fit(bundle, "min_matches", error);
    FOR_EACH(step, member(test, "steps")) {
        Chunk chunk = {.start = start, .ids = ids};
        Draw draw;
        if (!load_step(backend, bundle, member(step, "inputs"), ids, &chunk, error)) return false;
        if ((start += chunk.count) > backend->max_context) break; /* the caller asked for a context of a few tokens */
        if (!backend->step(backend, &chunk, 1, &draw, error)) return false;
        misses += draw.id != as_integer(member(step, "token"), 0, MAX_VOCAB, MAX_VOCAB);
    }
    set_neutral(&backend->rows, 0);
    if (misses <= count - needed) return backend->clear(backend, 0, false, error);
    return refuse(error, QSAMPLE_SELF_TEST_FAILED,
                  "this runtime or device samples wrongly: it does not give the tokens "
                  "of %.200s/" SELF_TEST ". Use another backend, or another version of the runtime or its driver.",
                  string_of(&bundle->folder));
}

bool run_self_test(Backend *backend, Bundle *bundle, qsample_error *error) {
    if (!has_file(bundle, SELF_TEST)) return true;
    cJSON *test = file_json(bundle, SELF_TEST, error);
    bool has_passed = test && run_steps(backend, bundle, test, error);
    cJSON_Delete(test);
    return has_passed;
}
