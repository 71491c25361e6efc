/* What an operator sees of its node: attributes and constants when it is made, and tensors when it runs.
 *
 * A graph may come from a stranger, so every function checks what it hands out. One that fails keeps the first reason
 * in the node, and the operator's caller gets it as ONNX Runtime's error. */
#pragma once

#include <stdbool.h>

#include "ort_api.h"

enum { MAX_RANK = 6, ANY = -1, LINE = 64 /* bytes in a cache line */ };
#define MAX_SIZE ((int64_t)1 << 25) /* of an axis, so that no product of two overflows */

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define UNUSED __attribute__((unused))
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

typedef struct {
    void *data;
    const int64_t *shape; /* no axis is empty */
    int type, rank;
    int64_t count;
} Tensor;

typedef struct {
    const OrtKernelInfo *info; /* while the operator is made */
    OrtKernelContext *context; /* while it runs */
    int step;                  /* of a chain: which step's attributes are read, or -1 */
    char error[200];
} Node;

typedef struct {
    const char *name;
    const int *output_types; /* of each output; or with no count, the one type of any number of them */
    int output_count, optional_outputs;
    void *(*create)(Node *);
    bool (*run)(void *kernel, Node *);
    void (*destroy)(void *kernel);
} Operator;

/* Returns false. */
bool fail(Node *node, const char *format, ...) __attribute__((format(printf, 2, 3)));
static inline bool has_failed(const Node *node) { return node->error[0]; }
/* Zeroed, for `free`. */
void *allocate(Node *node, int64_t count, size_t size);

/* An attribute that is absent has the value `otherwise`, which need not lie in the range. */
int64_t int_attribute(Node *node, const char *name, int64_t least, int64_t most, int64_t otherwise);
float float_attribute(Node *node, const char *name, float otherwise);
/* The index of a string among `choices`, or -1. */
int choice_attribute(Node *node, const char *name, const char *const *choices, int count);

int input_count(Node *node);
int output_count(Node *node);
bool get_constant(Node *node, int index, const char *name, Tensor *tensor);
bool get_input(Node *node, int index, const char *name, Tensor *tensor);
void *make_output(Node *node, int index, int rank, const int64_t *shape);
/* Fails unless `tensor` has this type, and these sizes where they are not ANY. */
bool has_form(Node *node, const Tensor *tensor, const char *name, int type, int rank, const int64_t *shape);
#define HAS_FORM(node, tensor, name, type, ...) \
    has_form(node, tensor, name, type, LENGTH(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})

/* Calls `task` `count` times, on ONNX Runtime's threads. The calls may or may not overlap. */
bool on_threads(Node *node, void (*task)(void *, size_t), int count, void *argument);
