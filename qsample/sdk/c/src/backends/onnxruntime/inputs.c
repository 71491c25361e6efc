#include "graphs.h"

static const float BELOW_ONE = 1 - 0x1p-11f; /* the largest float16 that is */

static void put_int(Buffer *buffer, size_t offset, int32_t value) { put_bytes(buffer, offset, &value, sizeof value); }

/* Padding reaches the cache, and repeats the last id, since an earlier request's id might make it NaN. */
static void put_ids(Buffer *buffer, size_t offset, size_t size, const Chunk *chunk) {
    int32_t ids[MAX_CHUNK];
    for (int32_t index = 0; index < (int32_t)(size / sizeof *ids); index++) {
        ids[index] = chunk ? chunk->ids[index < chunk->count ? index : chunk->count - 1] : 0;
    }
    put_bytes(buffer, offset, ids, size);
}

static int32_t mask_of(const Graphs *graphs, int32_t slot) {
    const Column *indices = column_named(&graphs->backend.rows, "mask_index");
    return graphs->seats[slot].chunk && get_cell(indices, slot, 0) >= 0 ? slot : -1;
}

static void put_row(const Graphs *graphs, Port *port, int32_t slot, size_t offset, size_t size) {
    const Seat *seat = &graphs->seats[slot];
    const Column *column = port->column;
    Buffer *buffer = &port->buffer;
    switch (port->source) {
    case FROM_STEP:
    case ALL_ZEROS: break;
    case FROM_COLUMN: put_bytes(buffer, offset, (const char *)column->data + slot * size, size); break;
    case INPUT_IDS: put_ids(buffer, offset, size, seat->chunk); break;
    case START_POSITION: put_int(buffer, offset, seat->position); break;
    case NUM_TOKENS: put_int(buffer, offset, seat->chunk ? seat->chunk->count : 0); break;
    case RESET: put_bytes(buffer, offset, &(uint8_t){seat->chunk && get_cell(column, slot, 0)}, 1); break;
    case TOKEN_MASKS:
        if (mask_of(graphs, slot) >= 0) put_bytes(buffer, slot * size, (const char *)column->data + slot * size, size);
        break;
    case MASK_INDEX:
        put_int(buffer, offset, mask_of(graphs, slot));
        for (size_t at = sizeof(int32_t); at < size; at += sizeof(int32_t)) put_int(buffer, offset + at, -1);
        break;
    case ROUNDED_TOP_P: {
        /* An NPU would round 0.9999 to 1, which is off. The step's margins allow for this value instead. */
        float top_p = (float)get_cell(column, slot, 0);
        put_bytes(buffer, offset, top_p < 1 && top_p > BELOW_ONE ? &BELOW_ONE : &top_p, sizeof top_p);
        break;
    }
    }
}

OrtStatus *write_inputs(Graphs *graphs, Graph *graph, Run run) {
    FOR_PORTS(port, graph->signature.inputs) {
        int64_t shape[MAX_AXES];
        shape_in_run(port, run, shape);
        if (port->source == FROM_COLUMN && shape[1] != port->column->width) {
            return api()->CreateStatus(ORT_INVALID_ARGUMENT, "the manifest gives a list the axis of another");
        }
        size_t size = row_bytes(port, run);
        for (int32_t row = 0; row < run.rows; row++) put_row(graphs, port, run.first + row, row * size, size);
        OrtStatus *status = send_changes(&graphs->memory, &port->buffer);
        if (status) return status;
    }
    return NULL;
}
