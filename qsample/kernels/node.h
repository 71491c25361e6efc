/* What an operator sees of its node: attributes and constants when it is made, and tensors when it runs.
 *
 * A graph may come from a stranger, so every function checks what it hands out. One that fails keeps the first reason
 * in the node, and its host reports it. The host is ONNX Runtime, or the library itself. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The types' numbers are ONNX's. */
enum { FLOAT32 = 1, UINT8 = 2, UINT16 = 4, INT32 = 6, INT64 = 7, BOOL = 9, FLOAT16 = 10, BFLOAT16 = 16 };
enum { MAX_RANK = 6, ANY = -1, LINE = 64 /* bytes in a cache line */ };
#define MAX_SIZE ((int64_t)1 << 25) /* of an axis, so that no product of two overflows */

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#ifndef EXPORTED /* the C library keeps the kernels to itself */
#define EXPORTED __attribute__((visibility("default")))
#endif
#define UNUSED __attribute__((unused))
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

typedef struct {
    void *data;
    const int64_t *shape; /* no axis is empty */
    int type, rank;
    int64_t count;
    bool is_state; /* of a flat host: it may be written in place */
} Tensor;

typedef struct Node Node;
typedef struct FlatStep FlatStep;
typedef void Task(void *argument, size_t index);

/* Where a node's attributes, tensors and threads come from. Each function is false, or NULL, if there is none. */
typedef struct {
    bool is_flat; /* its steps are flat, its caches are pages, and state is only ever updated in place */
    bool (*find_int)(Node *, const char *name, int64_t *value);
    bool (*find_float)(Node *, const char *name, float *value);
    bool (*find_text)(Node *, const char *name, char *value, size_t size);
    bool (*find_constant)(Node *, int index, Tensor *);
    bool (*find_input)(Node *, int index, Tensor *);
    void *(*make_output)(Node *, int index, int rank, const int64_t *shape);
    bool (*on_threads)(Node *, Task *, int count, void *argument);
} Host;

struct Node {
    const Host *host;
    const void *own;      /* the host's */
    int inputs, outputs;  /* how many, while the operator is made */
    const FlatStep *flat; /* while it runs, if the host's steps are flat */
    int step;             /* of a chain: which step's attributes are read, or -1 */
    char error[200];
};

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

bool get_constant(Node *node, int index, const char *name, Tensor *tensor);
bool get_input(Node *node, int index, const char *name, Tensor *tensor);
void *make_output(Node *node, int index, int rank, const int64_t *shape);
/* The memory of an input that a flat host lets its operators update. */
static inline void *writable_input(Node *node, const Tensor *tensor) {
    return tensor->is_state || fail(node, "an input that is written must be state") ? tensor->data : NULL;
}
/* Fails unless `tensor` has this type, and these sizes where they are not ANY. */
bool has_form(Node *node, const Tensor *tensor, const char *name, int type, int rank, const int64_t *shape);
#define HAS_FORM(node, tensor, name, type, ...) \
    has_form(node, tensor, name, type, LENGTH(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})

/* Calls `task` `count` times, on the host's threads. The calls may or may not overlap. */
static inline bool on_threads(Node *node, Task *task, int count, void *argument) {
    return node->host->on_threads(node, task, count, argument);
}
