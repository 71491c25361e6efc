/* A request's parameters as a step reads them: for each input, a host array with a row for each slot.
 *
 * The names and the types are those of the portable graph. */
#pragma once

#include "bundle/bundle.h"

typedef enum { FLOAT_ROWS, INT_ROWS, BOOL_ROWS } RowType; /* float, int32_t and uint8_t */

typedef struct {
    const char *name;
    RowType type;
    double neutral;
    int64_t width;
    int64_t most;  /* the widest that a list such as `logit_bias_ids` may grow, or 0 if this is no such list */
    void *data;    /* [slots, width]. A list's `data` and `width` may change between two steps */
} Column;

/* It has every input of a step but `input_ids`, `logits`, `num_drafts` and those that have a row for each token.
 * `token_masks` has a mask for each slot, and the slot's `mask_index` is its own number, or -1. */
typedef struct {
    Column *columns;
    int count;
    int32_t slots;
} Rows;

/* `inputs` is the manifest's list of ports. With `has_every_built_in`, add the inputs of every built-in processor. */
bool open_rows(Rows *rows, const Bundle *bundle, const cJSON *inputs, int32_t slots, bool has_every_built_in,
               qsample_error *error);
void close_rows(Rows *rows);

/* NULL if there is no such input. */
Column *column_named(const Rows *rows, const char *name);
double get_cell(const Column *column, int32_t slot, int64_t index);
void set_cell(Column *column, int32_t slot, int64_t index, double value);
/* Set the first cell of a slot's row, if there is such an input. */
void set_input(Rows *rows, const char *name, int32_t slot, double value);
/* Give all of a slot's inputs their neutral values, but for its mask. */
void set_neutral(Rows *rows, int32_t slot);
/* Make a list at least `width` wide. The new cells are neutral. */
bool widen_column(Column *column, int32_t slots, int64_t width, qsample_error *error);
