/* One of the kernels' operators: gather its settings and its tensors, open it, and run it. */
#pragma once

#include "bundle/bundle.h"
#include "kernels/hosts/standalone.h"

/* It starts as zeros. If memory runs out while it is gathered, `open_kernel` says so. */
typedef struct {
    Bytes attributes, inputs, outputs; /* lists of Attribute, and of pointers to Array */
    Instance *instance;
} Kernel;

/* A setting of the operation numbered `step`, or with -1 of the whole operator. `text` is NULL for a number. */
void add_attribute(Kernel *kernel, int step, const char *name, const char *text, double number);
void add_attributes(Kernel *kernel, int step, const cJSON *settings);
/* These are false if `array` is NULL, which a function that has failed returns. */
bool add_input(Kernel *kernel, Array *array);
bool add_output(Kernel *kernel, Array *array);
int input_count(const Kernel *kernel);

bool open_kernel(Kernel *kernel, const char *name, Threads *threads, const Bundle *bundle, qsample_error *error);
bool run_kernel(const Kernel *kernel, const FlatStep *step, qsample_error *error);
void close_kernel(Kernel *kernel);
