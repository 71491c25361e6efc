#include "node.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NAME_SIZE = 48 };

bool fail(Node *node, const char *format, ...) {
    if (has_failed(node)) return false;
    int used = node->step < 0 ? 0 : snprintf(node->error, sizeof node->error, "step %d: ", node->step);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(node->error + used, sizeof node->error - used, format, arguments);
    va_end(arguments);
    return false;
}

void *allocate(Node *node, int64_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) fail(node, "out of memory");
    return memory;
}

static bool succeeded(Node *node, OrtStatus *status) {
    if (!status) return true;
    fail(node, "%s", ort.GetErrorMessage(status));
    ort.ReleaseStatus(status);
    return false;
}

static bool was_found(OrtStatus *status) {
    if (status) ort.ReleaseStatus(status);
    return !status;
}

static const char *full_name(const Node *node, const char *name, char *buffer) {
    if (node->step < 0) return name;
    snprintf(buffer, NAME_SIZE, "%d.%s", node->step, name);
    return buffer;
}

int64_t int_attribute(Node *node, const char *name, int64_t least, int64_t most, int64_t otherwise) {
    char buffer[NAME_SIZE];
    int64_t value;
    if (!was_found(ort.KernelInfoGetAttribute_int64(node->info, full_name(node, name, buffer), &value))) {
        return otherwise;
    }
    if (value >= least && value <= most) return value;
    fail(node, "%s must be from %lld to %lld", name, (long long)least, (long long)most);
    return otherwise;
}

float float_attribute(Node *node, const char *name, float otherwise) {
    char buffer[NAME_SIZE];
    float value;
    OrtStatus *status = ort.KernelInfoGetAttribute_float(node->info, full_name(node, name, buffer), &value);
    return was_found(status) ? value : otherwise;
}

int choice_attribute(Node *node, const char *name, const char *const *choices, int count) {
    char buffer[NAME_SIZE], value[NAME_SIZE];
    size_t size = sizeof value;
    if (!was_found(ort.KernelInfoGetAttribute_string(node->info, full_name(node, name, buffer), value, &size))) {
        return -1;
    }
    for (int index = 0; index < count; index++) {
        if (!strcmp(value, choices[index])) return index;
    }
    fail(node, "%s is not one that these kernels know", name);
    return -1;
}

int input_count(Node *node) {
    size_t count = 0;
    succeeded(node, ort.KernelInfo_GetInputCount(node->info, &count));
    return (int)count;
}

int output_count(Node *node) {
    size_t count = 0;
    succeeded(node, ort.KernelInfo_GetOutputCount(node->info, &count));
    return (int)count;
}

static bool describe(Node *node, const OrtValue *value, const char *name, Tensor *tensor) {
    unsigned type;
    size_t rank;
    if (!value) return fail(node, "%s is missing", name);
    if (!succeeded(node, ort.GetTensorElementTypeAndShapeDataReference(value, &type, &tensor->shape, &rank))) {
        return false;
    }
    if (rank < 1 || rank > MAX_RANK) return fail(node, "%s must have 1 to %d axes", name, MAX_RANK);
    tensor->type = (int)type;
    tensor->rank = (int)rank;
    tensor->count = 1;
    for (size_t axis = 0; axis < rank; axis++) {
        if (tensor->shape[axis] < 1 || tensor->shape[axis] > MAX_SIZE) return fail(node, "%s is empty or huge", name);
    }
    for (size_t axis = 0; axis < rank; axis++) tensor->count *= tensor->shape[axis];
    return succeeded(node, ort.GetTensorMutableData((OrtValue *)value, &tensor->data));
}

bool get_constant(Node *node, int index, const char *name, Tensor *tensor) {
    int is_constant = 0;
    const OrtValue *value = NULL;
    if (index < 0 || index >= input_count(node)) return fail(node, "%s is missing", name);
    if (!succeeded(node, ort.KernelInfoGetConstantInput_tensor(node->info, index, &is_constant, &value))) return false;
    return is_constant ? describe(node, value, name, tensor) : fail(node, "%s must be a constant", name);
}

bool get_input(Node *node, int index, const char *name, Tensor *tensor) {
    const OrtValue *value = NULL;
    if (index >= 0 && !succeeded(node, ort.KernelContext_GetInput(node->context, index, &value))) return false;
    return describe(node, value, name, tensor);
}

void *make_output(Node *node, int index, int rank, const int64_t *shape) {
    OrtValue *value = NULL;
    void *data = NULL;
    if (succeeded(node, ort.KernelContext_GetOutput(node->context, index, shape, rank, &value)) && value) {
        succeeded(node, ort.GetTensorMutableData(value, &data));
    }
    if (!data) fail(node, "output %d is missing", index);
    return data;
}

bool has_form(Node *node, const Tensor *tensor, const char *name, int type, int rank, const int64_t *shape) {
    if (tensor->type != type) return fail(node, "%s has the wrong type", name);
    if (tensor->rank != rank) return fail(node, "%s must have %d axes, not %d", name, rank, tensor->rank);
    for (int axis = 0; axis < rank; axis++) {
        if (shape[axis] != ANY && shape[axis] != tensor->shape[axis]) {
            long long wanted = shape[axis], found = tensor->shape[axis];
            return fail(node, "axis %d of %s must be %lld, not %lld", axis, name, wanted, found);
        }
    }
    return true;
}

bool on_threads(Node *node, void (*task)(void *, size_t), int count, void *argument) {
    return succeeded(node, ort.KernelContext_ParallelFor(node->context, task, count, 0, argument));
}
