#include "rows.h"

#include <stdlib.h>

#include "generated/built_in_inputs.h"

enum { MOST_COLUMNS = 256 };

static size_t cell_bytes(const Column *column) { return column->type == BOOL_ROWS ? 1 : 4; }

static bool is_mask_table(const Column *column) { return !strcmp(column->name, "token_masks"); }

Column *column_named(const Rows *rows, const char *name) {
    for (int at = 0; at < rows->count; at++) {
        if (!strcmp(rows->columns[at].name, name)) return &rows->columns[at];
    }
    return NULL;
}

double get_cell(const Column *column, int32_t slot, int64_t index) {
    int64_t at = slot * column->width + index;
    if (column->type == FLOAT_ROWS) return ((const float *)column->data)[at];
    return column->type == INT_ROWS ? ((const int32_t *)column->data)[at] : ((const uint8_t *)column->data)[at];
}

void set_cell(Column *column, int32_t slot, int64_t index, double value) {
    int64_t at = slot * column->width + index;
    if (column->type == FLOAT_ROWS) ((float *)column->data)[at] = (float)value;
    else if (column->type == BOOL_ROWS) ((uint8_t *)column->data)[at] = value != 0;
    else ((int32_t *)column->data)[at] = value >= INT32_MIN && value <= INT32_MAX ? (int32_t)value : INT32_MAX;
}

void set_input(Rows *rows, const char *name, int32_t slot, double value) {
    Column *column = column_named(rows, name);
    if (column) set_cell(column, slot, 0, value);
}

static void fill_row(Column *column, int32_t slot) {
    for (int64_t index = 0; index < column->width; index++) set_cell(column, slot, index, column->neutral);
}

void set_neutral(Rows *rows, int32_t slot) {
    for (int at = 0; at < rows->count; at++) {
        if (!is_mask_table(&rows->columns[at])) fill_row(&rows->columns[at], slot);
    }
}

bool widen_column(Column *column, int32_t slots, int64_t width, qsample_error *error) {
    if (width <= column->width) return true;
    Column wider = *column;
    while (wider.width < width) wider.width *= 2; /* so that a runtime sees few shapes */
    if (!(wider.data = new_zeros((size_t)(slots * wider.width), cell_bytes(column), error))) return false;
    for (int32_t slot = 0; slot < slots; slot++) {
        fill_row(&wider, slot);
        for (int64_t at = 0; at < column->width; at++) set_cell(&wider, slot, at, get_cell(column, slot, at));
    }
    free(column->data);
    column->data = wider.data; /* only these two, since other threads read the rest */
    column->width = wider.width;
    return true;
}

static bool add_column(Rows *rows, Column column, qsample_error *error) {
    if (column_named(rows, column.name)) return true;
    if (!(column.data = new_zeros((size_t)(rows->slots * column.width), cell_bytes(&column), error))) return false;
    for (int32_t slot = 0; slot < rows->slots && column.neutral && !is_mask_table(&column); slot++) {
        fill_row(&column, slot);
    }
    rows->columns[rows->count++] = column;
    return true;
}

static bool is_of_a_run(const char *name, const cJSON *shape) {
    return !strcmp(name, "input_ids") || !strcmp(name, "logits") || !strcmp(name, "num_drafts") ||
           cJSON_GetArraySize(shape) > 2;
}

/* Whether a column has the form that the engine writes without looking. */
static bool is_usual(const Column *column, int32_t vocab_size) {
    if (is_mask_table(column) || !strcmp(column->name, "dry_breakers")) {
        return column->type == BOOL_ROWS && column->width == vocab_size && !column->most;
    }
    return strcmp(column->name, "seed") ? column->width <= MAX_LIST : column->width == 8;
}

static bool add_port(Rows *rows, const Bundle *bundle, const cJSON *port, qsample_error *error) {
    const cJSON *shape = member(port, "shape"), *dtype = member(port, "dtype"), *neutral = member(port, "neutral");
    const cJSON *width = cJSON_GetArrayItem(shape, 1);
    Column column = {
        .name = as_string(member(port, "name"), ""),
        .type = is_string(dtype, "bool") ? BOOL_ROWS : is_string(dtype, "float32") ? FLOAT_ROWS : INT_ROWS,
        .neutral = cJSON_IsNumber(neutral) ? neutral->valuedouble : cJSON_IsTrue(neutral),
        .width = cJSON_IsString(width) ? 1 : as_integer(width, 1, MAX_VOCAB, 0),
        .most = cJSON_IsString(width) ? MAX_LIST : 0,
    };
    if (is_of_a_run(column.name, shape)) return true;
    if (!strcmp(column.name, "mask_index")) column.width = 1, column.most = 0; /* no step has drafts */
    if (rows->count == MOST_COLUMNS || !column.width || !is_usual(&column, bundle->vocab_size)) {
        return damaged(bundle, error, "qsample.json: the input \"%.60s\" is not one that an export writes",
                       column.name);
    }
    return add_column(rows, column, error);
}

bool open_rows(Rows *rows, const Bundle *bundle, const cJSON *inputs, int32_t slots, bool has_every_built_in,
               qsample_error *error) {
    size_t built_in = has_every_built_in ? sizeof BUILT_IN_INPUTS / sizeof *BUILT_IN_INPUTS : 0;
    *rows = (Rows){.columns = new_zeros(MOST_COLUMNS, sizeof(Column), error), .slots = slots};
    if (!rows->columns) return false;
    for (size_t at = 0; at < built_in; at++) {
        Column column = BUILT_IN_INPUTS[at];
        if (!column.width) column.width = bundle->vocab_size;
        if (!add_column(rows, column, error)) return false;
    }
    FOR_EACH(port, inputs) {
        if (!add_port(rows, bundle, port, error)) return false;
    }
    return true;
}

void close_rows(Rows *rows) {
    for (int at = 0; at < rows->count; at++) free(rows->columns[at].data);
    free(rows->columns);
    *rows = (Rows){0};
}
