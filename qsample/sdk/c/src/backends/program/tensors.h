/* The tensors that a program's operators read and write, by name. */
#pragma once

#include "backends/rows.h"
#include "kernels/hosts/standalone.h"

typedef struct Named Named;

struct Named {
    Named *next;
    const char *name;
    Array array;
    bool owns_memory;
    const Column *column; /* if it shows one of the engine's inputs */
};

/* An array that has no memory yet. This and the next two last until `close_tensors`. */
Array *add_tensor(Named **tensors, const char *name, Array array, qsample_error *error);
/* Zeros of `form`'s type, shape and use, which take memory only where they are written. */
Array *add_zeros(Named **tensors, const char *name, Array form, qsample_error *error);
/* The array for an entry of the program's `inputs`: a constant, one that was added, or else an absent one. */
Array *tensor_for(Named **tensors, Bundle *bundle, const cJSON *input, qsample_error *error);

/* NULL if there is none. */
Named *tensor_named(Named *tensors, const char *name);
bool add_columns(Named **tensors, const Rows *rows, qsample_error *error);
/* Point the arrays at the engine's inputs as they are now, since a list may have grown. */
void follow_columns(Named *tensors);
void close_tensors(Named **tensors);

/* Read a type's name and a list of sizes. A size that is a name becomes `dynamic`. False if they make no tensor. */
bool read_form(const cJSON *dtype, const cJSON *shape, int64_t dynamic, Array *form);
