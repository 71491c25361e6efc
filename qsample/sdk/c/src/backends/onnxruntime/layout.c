#include "graphs.h"

enum { TENSORRT_ALIGNMENT = 256, MOST_SLOTS = 1 << 16 };

#define BOOL ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL
#define INT32 ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32
#define FLOAT32 ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT

static const struct {
    const char *name;
    Source source;
} SOURCES[] = {
    {"input_ids", INPUT_IDS},   {"start_position", START_POSITION}, {"num_tokens", NUM_TOKENS},
    {"reset", RESET},           {"token_masks", TOKEN_MASKS},       {"mask_index", MASK_INDEX},
    {"num_drafts", ALL_ZEROS},  {"image_embeddings", ALL_ZEROS},    {"image_remaining", ALL_ZEROS},
    {"logits", FROM_STEP},      {"step_status", FROM_STEP},
};

static const struct {
    const char *name;
    ONNXTensorElementDataType type;
    int64_t last_axis; /* after those of the rows and the positions, or 0 */
} RESULTS[RESULT_COUNT] = {
    {"tokens", INT32, 0},
    {"status", INT32, 0},
    {"token_logprobs", FLOAT32, 0},
    {"top_ids", INT32, TOP_LOGPROBS},
    {"top_logprobs", FLOAT32, TOP_LOGPROBS},
};

static bool is_named(const Port *port, const char *name) { return !strcmp(port->name, name); }

bool is_history(const Port *port) {
    return is_named(port, "repetition_state") || is_named(port, "presence_state") ||
           is_named(port, "frequency_state") || is_named(port, "token_state");
}

static const Port *input_ids(const Graph *graph) { return port_named(graph->signature.inputs, "input_ids"); }

static bool has_rows(const Graphs *graphs, const Port *port) {
    return port->axes[0] == input_ids(&graphs->step)->axes[0];
}

static bool misfit(const Graphs *graphs, const char *name, qsample_error *error) {
    return bad_port(graphs->bundle, name, "is missing, or does not fit the rest of the manifest", error);
}

/* Whether `write_inputs` can write an input from its source. */
static bool fits_source(const Graphs *graphs, const Port *port) {
    static const ONNXTensorElementDataType OF_ROWS[] = {[FLOAT_ROWS] = FLOAT32, [INT_ROWS] = INT32, [BOOL_ROWS] = BOOL};
    const Column *column = port->column;
    int64_t rows = port->axes[0], width = port->axes[1];
    if (port->source == ALL_ZEROS) return has_rows(graphs, port);
    if (port->rank != 2) return false;
    if (port->source == INPUT_IDS) return port->type == INT32 && has_rows(graphs, port) && width >= SEQUENCE;
    if (!column || OF_ROWS[column->type] != port->type) return false;
    if (port->source == TOKEN_MASKS) {
        return port->type == BOOL && (rows == MASKS || rows >= graphs->backend.slots) && width == column->width;
    }
    if (!has_rows(graphs, port)) return false;
    if (port->source == MASK_INDEX) return port->type == INT32 && (width == POSITIONS || width > 0);
    if (port->source == FROM_COLUMN) return width == STOPS || width == BIASES ? column->most : width == column->width;
    return width == 1 && port->type == (port->source == RESET ? BOOL : port->source == ROUNDED_TOP_P ? FLOAT32 : INT32);
}

static bool share_memory(const Graphs *graphs, Port *port, Ports of_step, const char *name, qsample_error *error) {
    Port *owner = port_named(of_step, name);
    if (!owner || !are_alike(port, owner)) return misfit(graphs, port->name, error);
    port->owner = owner;
    return true;
}

static bool plan_input(Graphs *graphs, const Graph *graph, Port *port, qsample_error *error) {
    for (size_t index = 0; index < sizeof SOURCES / sizeof *SOURCES; index++) {
        if (is_named(port, SOURCES[index].name)) port->source = SOURCES[index].source;
    }
    bool is_dense = graph == &graphs->dense;
    if (is_named(port, "top_p") && !is_dense && !strcmp(graph->listing.target, "npu")) port->source = ROUNDED_TOP_P;
    if (port->source == FROM_STEP) {
        const char *name = is_named(port, "logits") ? "logits" : "status";
        return is_dense ? share_memory(graphs, port, graphs->step.signature.outputs, name, error)
                        : misfit(graphs, port->name, error);
    }
    port->column = column_named(&graphs->backend.rows, port->name);
    return fits_source(graphs, port) || misfit(graphs, port->name, error);
}

/* Check that a cache has room for every write, and note how far a slot's state can go back. */
static bool plan_state(Graphs *graphs, const Port *port, qsample_error *error) {
    const Bundle *bundle = graphs->bundle;
    const cJSON *role = member(port->entry, "role"); /* qsample 0.2 wrote none, and had only caches and history */
    int32_t *max_rewind = &graphs->backend.max_rewind;
    bool fits = has_rows(graphs, port) && port->output;
    for (int axis = 1; axis < port->rank; axis++) fits &= port->axes[axis] > 0;

    if (is_history(port)) {
        bool is_tokens = is_named(port, "token_state"), has_counts = is_tokens || is_named(port, "frequency_state");
        fits &= port->rank == 2 && port->type == (has_counts ? INT32 : BOOL);
        fits &= is_tokens || port->axes[1] == bundle->vocab_size;
    } else if (is_string(role, "recurrent")) {
        *max_rewind = 0;
    } else if (member(port->entry, "ring")) {
        int32_t ring = (int32_t)as_integer(member(port->entry, "ring"), 0, MAX_POSITION, 0);
        if (ring < *max_rewind) *max_rewind = ring;
    } else {
        int64_t axis = role ? as_integer(member(port->entry, "time_axis"), 1, port->rank - 1, 0) : 2;
        int64_t positions = port->axes[axis] * as_integer(member(port->entry, "time_step"), 1, MAX_POSITION, 1);
        fits &= (!role || is_string(role, "cache")) && axis;
        fits &= positions >= bundle->max_context + bundle->max_chunk - 1;
    }
    return fits || misfit(graphs, port->name, error);
}

static bool find_results(const Graphs *graphs, const Graph *graph, Port **results, qsample_error *error) {
    for (int index = 0; index < RESULT_COUNT; index++) {
        Port *port = results[index] = port_named(graph->signature.outputs, RESULTS[index].name);
        int64_t last_axis = RESULTS[index].last_axis;
        if (!port || port->type != RESULTS[index].type || !has_rows(graphs, port) || port->axes[2] != last_axis) {
            return misfit(graphs, RESULTS[index].name, error);
        }
    }
    return true;
}

/* The decode graph has the step's state and outputs. The dense graph has some of its state. */
static bool plan_graph(Graphs *graphs, Graph *graph, qsample_error *error) {
    const Signature *own = &graph->signature, *step = &graphs->step.signature;
    FOR_PORTS(port, own->inputs) {
        if (!plan_input(graphs, graph, port, error)) return false;
    }
    FOR_PORTS(port, own->state) {
        bool is_planned = own == step ? plan_state(graphs, port, error)
                                      : share_memory(graphs, port, step->state, port->name, error);
        if (!is_planned) return false;
    }
    if (graph != &graphs->decode) {
        return find_results(graphs, graph, own == step ? graphs->results : graphs->dense_results, error);
    }
    FOR_PORTS(port, own->outputs) {
        if (!share_memory(graphs, port, step->outputs, port->name, error)) return false;
    }
    return own->outputs.count == step->outputs.count || misfit(graphs, "tokens", error);
}

static int32_t most_in_list(const Rows *rows, const char *name) {
    const Column *column = column_named(rows, name);
    return column && column->most ? (int32_t)column->most : 1;
}

static bool plan_sizes(Graphs *graphs, Options options, qsample_error *error) {
    const Bundle *bundle = graphs->bundle;
    Backend *backend = &graphs->backend;
    const Port *ids = input_ids(&graphs->step);
    const Port *decoded = graphs->decode.listing.name ? input_ids(&graphs->decode) : ids;
    if (!ids || !decoded || ids->axes[0] < BATCH || ids->axes[0] > MOST_SLOTS ||
        (ids->axes[1] != SEQUENCE && ids->axes[1] != bundle->max_chunk) ||
        (decoded != ids && (decoded->axes[1] < 1 || decoded->axes[1] > ids->axes[1]))) {
        return misfit(graphs, "input_ids", error);
    }
    if (ids->axes[0] != BATCH && options.slots > ids->axes[0]) {
        return refuse(error, QSAMPLE_BAD_ARGUMENT, "slots must be at most this bundle's static batch size, %d, got %d",
                      (int)ids->axes[0], options.slots);
    }
    backend->slots = ids->axes[0] != BATCH ? (int32_t)ids->axes[0] : options.slots ?: DEFAULT_SLOTS;
    graphs->prefill_width = ids->axes[1] == SEQUENCE ? 0 : (int32_t)ids->axes[1];
    graphs->decode_width = decoded->axes[1] == SEQUENCE ? 1 : (int32_t)decoded->axes[1];

    const cJSON *inputs = member(member(bundle->manifest, "signature"), "inputs");
    if (!open_rows(&backend->rows, bundle, inputs, backend->slots, false, error)) return false;
    graphs->largest = (Run){.rows = backend->slots, .width = bundle->max_chunk, .masks = backend->slots,
                            .stops = most_in_list(&backend->rows, "stop_token_ids"),
                            .biases = most_in_list(&backend->rows, "logit_bias_ids")};
    return true;
}

bool plan_ports(Graphs *graphs, Options options, qsample_error *error) {
    if (!plan_sizes(graphs, options, error)) return false;
    const char *needed[] = {"start_position", "num_tokens", "reset", "mask_index", "logprobs"};
    for (size_t index = 0; index < sizeof needed / sizeof *needed; index++) {
        if (!port_named(graphs->step.signature.inputs, needed[index])) return misfit(graphs, needed[index], error);
    }
    Graph *all[] = {&graphs->step, &graphs->decode, &graphs->dense};
    for (int index = 0; index < 3; index++) {
        if (all[index]->listing.name && !plan_graph(graphs, all[index], error)) return false;
    }
    return true;
}

/* The fewest rows that make a multiple of `alignment` bytes in every tensor of the state. */
static int32_t aligned_rows(const Graphs *graphs, size_t alignment) {
    int32_t rows = 1;
    FOR_PORTS(port, graphs->step.signature.state) {
        while (rows * row_bytes(port, graphs->largest) % alignment) rows *= 2;
    }
    return rows;
}

static bool allocate_graph(Graphs *graphs, Graph *graph, qsample_error *error) {
    const Signature *signature = &graph->signature;
    Ports lists[] = {signature->inputs, signature->state, signature->outputs};
    for (int index = 0; index < 3; index++) {
        FOR_PORTS(port, lists[index]) {
            size_t size = bytes_in_run(port, graphs->largest);
            if (port->owner == port && !open_buffer(&graphs->memory, &port->buffer, size, error)) return false;
        }
    }
    size_t arguments = signature->inputs.count + 2 * signature->state.count + signature->outputs.count;
    return (graph->names = new_zeros(arguments, sizeof *graph->names, error)) &&
           (graph->values = new_zeros(arguments, sizeof *graph->values, error));
}

bool allocate_ports(Graphs *graphs, qsample_error *error) {
    const Memory *memory = &graphs->memory;
    Graph *all[] = {&graphs->step, &graphs->decode, &graphs->dense};
    for (int index = 0; index < 3; index++) {
        if (all[index]->listing.name && !allocate_graph(graphs, all[index], error)) return false;
    }
    /* The CUDA provider runs a step three times to capture it, which would count its tokens thrice if in place. */
    FOR_PORTS(port, graphs->step.signature.state) {
        if (graphs->step.is_aliased || is_string(member(port->entry, "alias"), "required")) continue;
        if (!open_buffer(memory, &port->spare, port->buffer.size, error)) return false;
    }
    int32_t slots = graphs->backend.slots;
    bool is_static = input_ids(&graphs->step)->axes[0] != BATCH;
    graphs->start_multiple = is_static || memory->has_handles ? slots
                             : memory->device                 ? aligned_rows(graphs, TENSORRT_ALIGNMENT)
                                                              : 1;
    graphs->end_multiple = is_static ? slots : memory->has_handles ? aligned_rows(graphs, WORD) : 1;
    return (graphs->seats = new_zeros(slots, sizeof *graphs->seats, error));
}
