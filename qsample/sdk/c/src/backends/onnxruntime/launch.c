#include <stdio.h>

#include "graphs.h"

enum { CAPTURE_AT = 3 }; /* a run is captured the third time, so that one which does not recur costs no capture */

/* A GPU's provider captures the first run that has each id, and replays the rest. It never frees a capture. */
static OrtStatus *choose_options(Graphs *graphs, const Graph *graph, Run run, const OrtRunOptions **options) {
    *options = graphs->uncaptured;
    if (!graph->captures || run.width != graphs->decode_width) return NULL;
    Recurring *found = NULL;
    for (Recurring *each = graphs->recurring; each < graphs->recurring + MAX_SHAPES; each++) {
        if (!memcmp(&each->run, &run, sizeof run)) {
            found = each;
            break;
        }
        if (!each->options && (!found || each->count < found->count)) found = each;
    }
    if (!found) return NULL;
    if (memcmp(&found->run, &run, sizeof run)) *found = (Recurring){.run = run};
    if (!found->options) {
        if (++found->count < CAPTURE_AT) return NULL;
        char id[16];
        snprintf(id, sizeof id, "%d", (int)(found - graphs->recurring) + 1);
        OrtRunOptions *made = NULL;
        OrtStatus *status = api()->CreateRunOptions(&made) ?: api()->AddRunConfigEntry(made, "gpu_graph_id", id);
        if (status) return api()->ReleaseRunOptions(made), status;
        found->options = made;
    }
    *options = found->options;
    return NULL;
}

static bool uses_spare(const Graph *graph, const Port *state) {
    return state->output && state->owner->spare.host && !graph->is_aliased;
}

typedef struct {
    const Memory *memory;
    Graph *graph;
    Run run;
    size_t count;
    OrtStatus *status;
} Arguments;

static void add_argument(Arguments *arguments, const char *name, const Port *port, const Buffer *buffer, int32_t row) {
    if (arguments->status) return;
    int64_t shape[MAX_AXES];
    shape_in_run(port, arguments->run, shape);
    OrtValue **value = &arguments->graph->values[arguments->count];
    size_t offset = row ? row * row_bytes(port, arguments->run) : 0;
    arguments->status = view_buffer(arguments->memory, buffer, offset, port->type, shape, port->rank, value);
    if (!arguments->status) arguments->graph->names[arguments->count++] = name;
}

static OrtStatus *run_graph(Graphs *graphs, Graph *graph, Run run, const OrtRunOptions *options) {
    const Signature *signature = &graph->signature;
    Arguments all = {.memory = &graphs->memory, .graph = graph, .run = run};
    FOR_PORTS(port, signature->inputs) add_argument(&all, port->name, port, &port->owner->buffer, 0);
    FOR_PORTS(port, signature->state) add_argument(&all, port->name, port, &port->owner->buffer, run.first);
    size_t inputs = all.count;
    FOR_PORTS(port, signature->outputs) add_argument(&all, port->name, port, &port->owner->buffer, 0);
    FOR_PORTS(port, signature->state) {
        const Buffer *written = uses_spare(graph, port) ? &port->owner->spare : &port->owner->buffer;
        if (port->output) add_argument(&all, port->output, port, written, run.first);
    }
    OrtStatus *status = all.status ?: api()->Run(graph->session, options, graph->names,
                                                 (const OrtValue *const *)graph->values, inputs, graph->names + inputs,
                                                 all.count - inputs, graph->values + inputs);
    for (size_t index = 0; index < all.count; index++) api()->ReleaseValue(graph->values[index]);
    return status;
}

/* The two buffers can change places only if every row ran, and no capture holds their addresses. */
static OrtStatus *keep_state(Graphs *graphs, const Graph *graph, Run run) {
    FOR_PORTS(port, graph->signature.state) {
        if (!uses_spare(graph, port)) continue;
        Buffer *buffer = &port->owner->buffer, *spare = &port->owner->spare, old = *buffer;
        size_t size = row_bytes(port, run);
        if (run.rows == graphs->backend.slots && !graphs->step.captures) {
            *buffer = *spare, *spare = old;
            continue;
        }
        OrtStatus *status = copy_bytes(&graphs->memory, buffer, spare, run.first * size, run.rows * size);
        if (status) return status;
    }
    return NULL;
}

OrtStatus *launch(Graphs *graphs, Graph *graph, Run run) {
    const OrtRunOptions *options;
    return choose_options(graphs, graph, run, &options) ?: write_inputs(graphs, graph, run)
           ?: run_graph(graphs, graph, run, options) ?: keep_state(graphs, graph, run);
}
