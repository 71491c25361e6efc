/* The library as its own host, which runs a bundle's program with no runtime around it.
 *
 * The caller opens each operator once, on arrays that it keeps, and then runs it on one flat step after another.
 * The callers are qsample's Python package and its C library. Functions that can fail write the reason to `error`,
 * which has room for ERROR_BYTES. */
#pragma once

#include "../slots.h"
#include "threads.h"

enum { ERROR_BYTES = sizeof((Node){0}.error) };

typedef struct {
    const char *name, *text; /* `text` is NULL for a number */
    double number;
} Attribute;

/* What the operators may do with an array. One that grows is an output whose memory the library finds. */
typedef enum { CONSTANT, INPUT, STATE, OUTPUT, GROWS } Use;

typedef struct {
    void *data;
    int64_t bytes, shape[MAX_RANK];
    int32_t type, rank, use;
} Array;

typedef struct Instance Instance;

/* `attributes` are sorted by name. The two lists of arrays, and the arrays in them, must outlive the instance. */
EXPORTED Instance *qsample_open_operator(const char *name, const Attribute *attributes, int attribute_count,
                                         Array *const *inputs, int input_count, Array *const *outputs,
                                         int output_count, Threads *threads, char *error);
/* With no `step`, the sampler takes a padded step from its inputs, as it does in a graph. */
EXPORTED bool qsample_run_operator(Instance *instance, const FlatStep *step, char *error);
EXPORTED void qsample_close_operator(Instance *instance);
