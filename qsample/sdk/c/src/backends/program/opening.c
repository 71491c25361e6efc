#include <stdlib.h>

#include "generated/built_in_inputs.h"
#include "kernels/system/system.h"
#include "program.h"

enum { PROGRAM_VERSION = 1, MOST_OPERANDS = 1 << 16, SPIN_MICROSECONDS = 2000 /* longer than between two steps */ };

static void close_program(Backend *backend) {
    Program *program = (Program *)backend;
    close_kernel(&program->sampler);
    close_kernel(&program->chain);
    if (program->threads) qsample_close_threads(program->threads);
    close_tensors(&program->tensors);
    close_pages(&program->pages);
    close_rows(&backend->rows);
    free(program->runs);
    free(program->ids);
    free(program);
}

static bool does_not_fit(const Bundle *bundle, const char *what, qsample_error *error) {
    return damaged(bundle, error, "program.json does not fit its model, in %.80s", what);
}

/* Zeros with a row for each slot. */
static Array *add_rows(Program *program, const char *name, int type, int64_t width, Use use, qsample_error *error) {
    Array form = {.shape = {program->backend.slots, width}, .type = type, .rank = 2, .use = use};
    return add_zeros(&program->tensors, name, form, error);
}

static bool add_inputs(Program *program, const Bundle *bundle, const cJSON *ports, qsample_error *error) {
    Backend *backend = &program->backend;
    if (!open_rows(&backend->rows, bundle, ports, backend->slots, true, error)) return false;
    program->slots_mask = column_named(&backend->rows, "mask_index");
    program->prompt_length = column_named(&backend->rows, "prompt_length");
    if (!program->slots_mask || !program->prompt_length) return does_not_fit(bundle, "its inputs", error);

    int count = 0;
    FOR_EACH(port, ports) {
        Array form = {.use = INPUT};
        if (cJSON_GetArraySize(member(port, "shape")) != 3) continue;
        if (count == IMAGE_INPUTS || !read_form(member(port, "dtype"), member(port, "shape"), 1, &form)) {
            return does_not_fit(bundle, "its inputs", error);
        }
        form.shape[0] = 1, form.shape[1] = step_room(backend);
        program->by_token[count] = add_zeros(&program->tensors, as_string(member(port, "name"), ""), form, error);
        if (!program->by_token[count++]) return false;
    }
    /* The sampler asks for the ids and the drafts, and reads the step's runs instead. */
    return add_columns(&program->tensors, &backend->rows, error) &&
           add_rows(program, "input_ids", INT32, 1, INPUT, error) &&
           add_rows(program, "num_drafts", INT32, 1, INPUT, error) &&
           (program->mask_index = add_rows(program, "mask_index", INT32, 1, INPUT, error));
}

static bool add_state(Program *program, const Bundle *bundle, const cJSON *ports, qsample_error *error) {
    static const char *const NAMES[] = {"repetition_state", "presence_state", "frequency_state", "token_state"};
    static const int TYPES[] = {BOOL, BOOL, INT32, INT32};
    Backend *backend = &program->backend;
    FOR_EACH(port, ports) {
        const char *name = as_string(member(port, "name"), "");
        Array form = {.use = STATE};
        if (!is_string(member(port, "role"), "recurrent")) continue;
        if (!read_form(member(port, "dtype"), member(port, "shape"), backend->slots, &form)) {
            return does_not_fit(bundle, name, error);
        }
        if (!add_zeros(&program->tensors, name, form, error)) return false;
        backend->max_rewind = 0; /* such state sums up all of a slot's tokens, so it has no part to go on from */
        backend->copy = NULL;
    }
    for (int at = 0; at < HISTORY_STATES; at++) {
        int64_t width = at == HISTORY_STATES - 1 ? backend->max_context : bundle->vocab_size;
        if (!add_rows(program, NAMES[at], TYPES[at], width, STATE, error)) return false;
        program->history[at] = program->tensors;
    }
    return true;
}

/* The pages and their tables take the places of the graph's caches, which a program does not read. */
static bool add_operands(Program *program, Bundle *bundle, const cJSON *inputs, Ids *spare, qsample_error *error) {
    FOR_EACH(input, inputs) {
        const char *name = as_string(member(input, "name"), "");
        bool is_cache = !strncmp(name, "key_cache", 9) || !strncmp(name, "value_cache", 11);
        Array *array;
        if (is_cache && spare->length < 2 * MOST_GROUPS) {
            PageGroup *group = &program->pages.groups[spare->length / 2];
            array = spare->length % 2 ? &group->table : &group->memory;
            add_id(spare, input_count(&program->chain));
        } else {
            array = tensor_for(&program->tensors, bundle, input, error);
        }
        if (!add_input(&program->chain, array)) return false;
    }
    return !spare->has_failed || out_of_memory(error);
}

static bool add_operations(Program *program, const Bundle *bundle, const cJSON *operations, const Ids *spare,
                           const char *cache_type, qsample_error *error) {
    Kernel *chain = &program->chain;
    int step = 0;
    FOR_EACH(operation, operations) {
        Place place;
        add_attributes(chain, step, operation);
        if (has_cache(operation)) {
            if (!place_layer(&program->pages, operations, operation, input_count(chain) + step, &place) ||
                2 * (size_t)place.group + 1 >= spare->length) {
                return does_not_fit(bundle, "its attention", error);
            }
            add_attribute(chain, step, "pages", NULL, spare->data[2 * place.group]);
            add_attribute(chain, step, "table", NULL, spare->data[2 * place.group + 1]);
            add_attribute(chain, step, "first_block", NULL, (double)place.first_block);
            add_attribute(chain, step, "cache_type", cache_type, 0);
        }
        step++;
    }
    add_attribute(chain, -1, "steps", NULL, step);
    return true;
}

static bool open_chain(Program *program, Bundle *bundle, const cJSON *file, const char *cache_type,
                       qsample_error *error) {
    Backend *backend = &program->backend;
    const Array grows = {.type = FLOAT32, .use = GROWS};
    Ids spare = {0};
    bool is_gathered = add_operands(program, bundle, member(file, "inputs"), &spare, error) &&
                       add_operations(program, bundle, member(file, "operations"), &spare, cache_type, error);
    free_ids(&spare);
    if (!is_gathered || !reserve_pages(&program->pages, backend->slots, backend->max_context, cache_type, error)) {
        return false;
    }
    if (has_window(&program->pages)) backend->max_rewind = MIN(backend->max_rewind, KEPT_BEHIND);
    FOR_EACH(name, member(file, "outputs")) {
        const char *own = is_string(name, "logits") ? "logits" : NULL;
        if (!add_output(&program->chain, add_tensor(&program->tensors, own, grows, error))) return false;
    }
    /* The operator's last output is never read. */
    return add_output(&program->chain, add_tensor(&program->tensors, NULL, grows, error)) &&
           open_kernel(&program->chain, "Chain", program->threads, bundle, error);
}

static bool open_sampler(Program *program, Bundle *bundle, const cJSON *file, qsample_error *error) {
    Kernel *sampler = &program->sampler;
    Named **history = program->history;
    add_attributes(sampler, -1, member(file, "sampler"));
    add_attribute(sampler, -1, "probs", NULL, 0);
    FOR_EACH(input, member(file, "sampler_inputs")) {
        if (!add_input(sampler, tensor_for(&program->tensors, bundle, input, error))) return false;
    }
    for (int at = 0; at <= LENGTH(BUILT_IN_INPUTS); at++) {
        const char *name = at < LENGTH(BUILT_IN_INPUTS) ? BUILT_IN_INPUTS[at].name : "token_state";
        add_attribute(sampler, -1, name, NULL, input_count(sampler));
        add_input(sampler, &tensor_named(program->tensors, name)->array);
    }
    /* The outputs, in the order of kernels/sampler/sampler.c. */
    return add_output(sampler, program->tokens = add_rows(program, NULL, INT32, 1, OUTPUT, error)) &&
           add_output(sampler, program->status = add_rows(program, NULL, INT32, 1, OUTPUT, error)) &&
           add_output(sampler, program->logprobs = add_rows(program, NULL, FLOAT32, 1, OUTPUT, error)) &&
           add_output(sampler, program->top_ids = add_rows(program, NULL, INT32, TOP_LOGPROBS, OUTPUT, error)) &&
           add_output(sampler, program->top_logprobs = add_rows(program, NULL, FLOAT32, TOP_LOGPROBS, OUTPUT, error)) &&
           add_output(sampler, &history[0]->array) && add_output(sampler, &history[1]->array) &&
           add_output(sampler, &history[2]->array) &&
           add_output(sampler, add_rows(program, NULL, INT32, 1, OUTPUT, error)) &&               /* num_accepted */
           add_output(sampler, add_tensor(&program->tensors, NULL, (Array){.use = OUTPUT}, error)) && /* probs */
           add_output(sampler, &history[3]->array) && open_kernel(sampler, "Sampler", program->threads, bundle, error);
}

/* Fill in the options that were left to the bundle. */
static bool complete_options(const Bundle *bundle, Options *options, qsample_error *error) {
    const cJSON *details = member(bundle->manifest, "program");
    int32_t longest = (int32_t)as_integer(member(details, "longest_context"), 2, MAX_POSITION, 0);
    int32_t context = (int32_t)as_integer(member(details, "context"), 2, longest, 0);
    const char *type = as_string(member(details, "kv_cache"), "float32");
    if (as_integer(member(details, "version"), 1, PROGRAM_VERSION, 0) == 0) {
        return refuse(error, QSAMPLE_UNSUPPORTED, "%.200s has a program from a later qsample. Upgrade this library.",
                      string_of(&bundle->folder));
    }
    if (!context) return damaged(bundle, error, "qsample.json: program has a context that no export gives");
    if (options->max_context > longest) {
        return refuse(error, QSAMPLE_BAD_ARGUMENT, "max_context must be at most %d for this bundle, got %d", longest,
                      options->max_context);
    }
    if (!options->max_context) options->max_context = context;
    if (!options->kv_cache) options->kv_cache = type;
    if (!options->slots) options->slots = DEFAULT_SLOTS;
    options->threads = options->threads ? MIN(options->threads, allowed_threads()) : default_threads();
    return true;
}

static bool open_parts(Program *program, Bundle *bundle, const cJSON *file, Options options, qsample_error *error) {
    const cJSON *signature = member(member(member(bundle->manifest, "graph_details"), "native"), "signature");
    const cJSON *lists[] = {member(file, "inputs"),         member(file, "operations"), member(file, "outputs"),
                            member(file, "sampler_inputs"), member(signature, "state")};
    for (int at = 0; at < LENGTH(lists); at++) {
        if (!cJSON_IsArray(lists[at]) || cJSON_GetArraySize(lists[at]) > MOST_OPERANDS) {
            return does_not_fit(bundle, "its lists", error);
        }
    }
    if (!(program->threads = qsample_open_threads(options.threads, SPIN_MICROSECONDS))) return out_of_memory(error);
    return (program->runs = new_zeros((size_t)options.slots, sizeof *program->runs, error)) &&
           (program->ids = new_zeros((size_t)step_room(&program->backend), sizeof *program->ids, error)) &&
           add_inputs(program, bundle, member(signature, "inputs"), error) &&
           add_state(program, bundle, member(signature, "state"), error) &&
           open_chain(program, bundle, file, options.kv_cache, error) && open_sampler(program, bundle, file, error);
}

Backend *open_program(Bundle *bundle, Options options, qsample_error *error) {
    cJSON *file = complete_options(bundle, &options, error) ? file_json(bundle, "program.json", error) : NULL;
    Program *program = file ? new_zeros(1, sizeof *program, error) : NULL;
    if (program) {
        program->backend = (Backend){
            .name = "native",
            .slots = options.slots,
            .max_context = options.max_context,
            .max_chunk = MAX_CHUNK,
            .max_top_k = (int32_t)as_integer(member(member(file, "sampler"), "max_top_k"), 1, MAX_VOCAB, 1),
            .max_rewind = MAX_POSITION,
            .step = step_program,
            .rewind = rewind_program,
            .copy = copy_program,
            .clear = clear_program,
            .close = close_program,
        };
    }
    if (program && !open_parts(program, bundle, file, options, error)) {
        close_program(&program->backend);
        program = NULL;
    }
    cJSON_Delete(file);
    evict_files(bundle);
    return (Backend *)program;
}
