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

static const char *full_name(const Node *node, const char *name, char *buffer) {
    if (node->step < 0) return name;
    snprintf(buffer, NAME_SIZE, "%d.%s", node->step, name);
    return buffer;
}

int64_t int_attribute(Node *node, const char *name, int64_t least, int64_t most, int64_t otherwise) {
    char buffer[NAME_SIZE];
    int64_t value;
    if (!node->host->find_int(node, full_name(node, name, buffer), &value)) return otherwise;
    if (value >= least && value <= most) return value;
    fail(node, "%s must be from %lld to %lld", name, (long long)least, (long long)most);
    return otherwise;
}

float float_attribute(Node *node, const char *name, float otherwise) {
    char buffer[NAME_SIZE];
    float value;
    return node->host->find_float(node, full_name(node, name, buffer), &value) ? value : otherwise;
}

int choice_attribute(Node *node, const char *name, const char *const *choices, int count) {
    char buffer[NAME_SIZE], value[NAME_SIZE];
    if (!node->host->find_text(node, full_name(node, name, buffer), value, sizeof value)) return -1;
    for (int index = 0; index < count; index++) {
        if (!strcmp(value, choices[index])) return index;
    }
    fail(node, "%s is not one that these kernels know", name);
    return -1;
}

static bool count_values(Node *node, const char *name, Tensor *tensor) {
    if (tensor->rank < 1 || tensor->rank > MAX_RANK) return fail(node, "%s must have 1 to %d axes", name, MAX_RANK);
    tensor->count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] < 1 || tensor->shape[axis] > MAX_SIZE) return fail(node, "%s is empty or huge", name);
    }
    for (int axis = 0; axis < tensor->rank; axis++) tensor->count *= tensor->shape[axis];
    return true;
}

bool get_constant(Node *node, int index, const char *name, Tensor *tensor) {
    if (index < 0 || index >= node->inputs) return fail(node, "%s is missing", name);
    if (!node->host->find_constant(node, index, tensor)) return fail(node, "%s must be a constant", name);
    return count_values(node, name, tensor);
}

bool get_input(Node *node, int index, const char *name, Tensor *tensor) {
    if (index < 0 || !node->host->find_input(node, index, tensor)) return fail(node, "%s is missing", name);
    return count_values(node, name, tensor);
}

void *make_output(Node *node, int index, int rank, const int64_t *shape) {
    void *data = node->host->make_output(node, index, rank, shape);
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
