#include "operator.h"

#include <stdio.h>
#include <stdlib.h>

void add_attribute(Kernel *kernel, int step, const char *name, const char *text, double number) {
    size_t size = strlen(name) + 16, before = kernel->attributes.length;
    char *full_name = malloc(size);
    if (full_name) {
        if (step < 0) snprintf(full_name, size, "%s", name);
        else snprintf(full_name, size, "%d.%s", step, name);
        add_bytes(&kernel->attributes, &(Attribute){full_name, text, number}, sizeof(Attribute));
    }
    if (kernel->attributes.length > before) return;
    kernel->attributes.has_failed = true;
    free(full_name);
}

void add_attributes(Kernel *kernel, int step, const cJSON *settings) {
    FOR_EACH(each, settings) {
        if (each->string) add_attribute(kernel, step, each->string, as_string(each, NULL), each->valuedouble);
    }
}

bool add_input(Kernel *kernel, Array *array) {
    add_bytes(&kernel->inputs, &array, sizeof array);
    return array;
}

bool add_output(Kernel *kernel, Array *array) {
    add_bytes(&kernel->outputs, &array, sizeof array);
    return array;
}

int input_count(const Kernel *kernel) { return (int)(kernel->inputs.length / sizeof(Array *)); }

static int by_name(const void *first, const void *second) {
    return strcmp(((const Attribute *)first)->name, ((const Attribute *)second)->name);
}

static void free_attributes(Kernel *kernel) {
    const Attribute *attributes = (const Attribute *)kernel->attributes.data;
    for (size_t at = 0; at < kernel->attributes.length / sizeof *attributes; at++) free((char *)attributes[at].name);
    free_bytes(&kernel->attributes);
}

static bool is_for_memory(const char *reason) { return strstr(reason, "out of memory"); }

bool open_kernel(Kernel *kernel, const char *name, Threads *threads, const Bundle *bundle, qsample_error *error) {
    if (kernel->attributes.has_failed || kernel->inputs.has_failed || kernel->outputs.has_failed) {
        return out_of_memory(error);
    }
    char reason[ERROR_BYTES];
    size_t count = kernel->attributes.length / sizeof(Attribute);
    qsort(kernel->attributes.data, count, sizeof(Attribute), by_name);
    kernel->instance =
        qsample_open_operator(name, (const Attribute *)kernel->attributes.data, (int)count,
                              (Array **)kernel->inputs.data, input_count(kernel), (Array **)kernel->outputs.data,
                              (int)(kernel->outputs.length / sizeof(Array *)), threads, reason);
    free_attributes(kernel);
    if (kernel->instance) return true;
    return is_for_memory(reason) ? out_of_memory(error) : damaged(bundle, error, "program.json: %s", reason);
}

bool run_kernel(const Kernel *kernel, const FlatStep *step, qsample_error *error) {
    char reason[ERROR_BYTES];
    if (qsample_run_operator(kernel->instance, step, reason)) return true;
    if (is_for_memory(reason)) return out_of_memory(error);
    return refuse(error, QSAMPLE_RUN_FAILED, "the kernels refuse the program: %s", reason);
}

void close_kernel(Kernel *kernel) {
    if (kernel->instance) qsample_close_operator(kernel->instance);
    free_attributes(kernel);
    free_bytes(&kernel->inputs);
    free_bytes(&kernel->outputs);
}
