/* A step as runs of the graphs. A run takes a range of slots, and pads them all to its longest chunk. */
#include "graphs.h"

/* The step's chunks and their draws. */
typedef struct {
    const Chunk *chunks;
    Draw *draws;
    int count;
} Step;

static bool is_decoding(const Graphs *graphs, const Chunk *chunk) { return chunk->count <= graphs->decode_width; }

static int32_t list_width(const Graphs *graphs, const char *name) {
    const Column *column = column_named(&graphs->backend.rows, name);
    return column ? (int32_t)column->width : 1;
}

/* The least run that the graph and the device allow for one chunk. */
static Run run_for(const Graphs *graphs, const Chunk *chunk) {
    const Backend *backend = &graphs->backend;
    int32_t first = chunk->slot - chunk->slot % graphs->start_multiple;
    int32_t end = chunk->slot - chunk->slot % graphs->end_multiple + graphs->end_multiple;
    bool has_mask = get_cell(column_named(&backend->rows, "mask_index"), chunk->slot, 0) >= 0;
    return (Run){
        .first = first,
        .rows = (end < backend->slots ? end : backend->slots) - first,
        .width = is_decoding(graphs, chunk) ? graphs->decode_width : graphs->prefill_width ?: chunk->count,
        .stops = list_width(graphs, "stop_token_ids"),
        .biases = list_width(graphs, "logit_bias_ids"),
        .masks = has_mask ? backend->slots : 1,
    };
}

static int64_t cost_of(const Graphs *graphs, Run run) {
    return (int64_t)run.rows * run.width + graphs->host.provider->run_cost;
}

/* Make a run take a later one's slots too, unless the padding would cost more than that saves. */
static bool join(const Graphs *graphs, Run *run, Run later) {
    Run joined = *run;
    joined.rows = later.first + later.rows - run->first;
    if (later.width > joined.width) joined.width = later.width;
    if (later.masks > joined.masks) joined.masks = later.masks;
    if (cost_of(graphs, joined) > cost_of(graphs, *run) + cost_of(graphs, later)) return false;
    *run = joined;
    return true;
}

static const void *result_row(Port *const *results, int which, Run run, int32_t slot) {
    return results[which]->buffer.host + (slot - run.first) * row_bytes(results[which], run);
}

/* Copy a graph's results into the draws that are still pending. */
static OrtStatus *read_draws(Graphs *graphs, Port *const *results, Run run, Step step, bool *has_pending) {
    const Column *logprobs = column_named(&graphs->backend.rows, "logprobs");
    int needed = TOKEN_LOGPROBS;
    for (int32_t slot = run.first; slot < run.first + run.rows; slot++) {
        if (graphs->seats[slot].chunk && get_cell(logprobs, slot, 0)) needed = RESULT_COUNT;
    }
    for (int which = 0; which < needed; which++) {
        OrtStatus *status = fetch_bytes(&graphs->memory, &results[which]->buffer, bytes_in_run(results[which], run));
        if (status) return status;
    }
    *has_pending = false;
    for (int32_t slot = run.first; slot < run.first + run.rows; slot++) {
        const Chunk *chunk = graphs->seats[slot].chunk;
        Draw *draw = chunk ? &step.draws[chunk - step.chunks] : NULL;
        if (!draw || draw->status != PENDING) continue;
        memcpy(&draw->id, result_row(results, TOKENS, run, slot), sizeof draw->id);
        memcpy(&draw->status, result_row(results, STATUS, run, slot), sizeof draw->status);
        *has_pending |= draw->status == PENDING;
        if (needed < RESULT_COUNT) continue;
        memcpy(&draw->logprob, result_row(results, TOKEN_LOGPROBS, run, slot), sizeof draw->logprob);
        memcpy(draw->top_ids, result_row(results, TOP_IDS, run, slot), sizeof draw->top_ids);
        memcpy(draw->top_logprobs, result_row(results, TOP_VALUES, run, slot), sizeof draw->top_logprobs);
    }
    return NULL;
}

/* Run the chunks that have taken their seats, and move those seats on. */
static OrtStatus *run_seated(Graphs *graphs, Run run, Step step) {
    Graph *graph = graphs->decode.session && run.width == graphs->decode_width ? &graphs->decode : &graphs->step;
    bool has_pending = false;
    OrtStatus *status = launch(graphs, graph, run) ?: read_draws(graphs, graphs->results, run, step, &has_pending);
    if (!status && has_pending && graphs->dense.session) {
        status = launch(graphs, &graphs->dense, run)
                     ?: read_draws(graphs, graphs->dense_results, run, step, &has_pending);
    }
    /* A full slot's padding would overrun its cache. No prompt can reuse the last position, so it may go there. */
    int32_t last = graphs->bundle->max_context - 1;
    for (Seat *seat = graphs->seats + run.first; seat < graphs->seats + run.first + run.rows; seat++) {
        int32_t position = seat->position + (seat->chunk ? seat->chunk->count : 0);
        *seat = (Seat){position < last ? position : last, NULL};
    }
    return status;
}

/* Run either the chunks that decode or the longer ones. */
static OrtStatus *run_alike(Graphs *graphs, Step step, bool are_decoding) {
    Run run = {0};
    for (const Chunk *chunk = step.chunks; chunk < step.chunks + step.count; chunk++) {
        if (is_decoding(graphs, chunk) != are_decoding) continue;
        Run own = run_for(graphs, chunk);
        if (!run.rows || !join(graphs, &run, own)) {
            OrtStatus *status = run.rows ? run_seated(graphs, run, step) : NULL;
            if (status) return status;
            run = own;
        }
        graphs->seats[chunk->slot].chunk = chunk;
    }
    return run.rows ? run_seated(graphs, run, step) : NULL;
}

static bool check_draw(const Graphs *graphs, const Draw *draw, qsample_error *error) {
    bool has_token = draw->status == DRAWN || draw->status == DRAWN_FROM_TOP;
    if (has_token && draw->id >= 0 && draw->id < graphs->bundle->vocab_size) return true;
    if (!has_token && draw->status > DRAWN && draw->status < PENDING) return true;
    return refuse(error, QSAMPLE_RUN_FAILED, "the graph gave the token %d with the status %d, which no export's does",
                  draw->id, draw->status);
}

bool step_graphs(Backend *backend, const Chunk *chunks, int count, Draw *draws, qsample_error *error) {
    Graphs *graphs = (Graphs *)backend;
    const Column *positions = column_named(&backend->rows, "start_position");
    int32_t last = graphs->bundle->max_context - 1;
    for (int32_t slot = 0; slot < backend->slots; slot++) {
        int32_t position = (int32_t)get_cell(positions, slot, 0);
        graphs->seats[slot] = (Seat){position < last ? position : last, NULL};
    }
    for (int index = 0; index < count; index++) draws[index] = (Draw){.status = PENDING};

    Step step = {chunks, draws, count};
    enter_provider(graphs->host.provider);
    OrtStatus *status = run_alike(graphs, step, true) ?: run_alike(graphs, step, false);
    leave_provider(graphs->host.provider);
    if (!succeeded(status, QSAMPLE_RUN_FAILED, "run the graph", error)) return false;
    for (int index = 0; index < count; index++) {
        if (!check_draw(graphs, &draws[index], error)) return false;
    }
    return true;
}
