/* qsample.Chain: steps that follow each other in a model, as one node (see docs/targets/native.md).
 *
 * With one token a step, a node of its own would cost more than most steps' arithmetic. Within a chain the threads
 * stay awake. */
#pragma once

#include "../isa/isa.h"
#include "../team.h"

extern const Operator CHAIN;

/* Memory that gets its address when every step has been planned. */
typedef struct {
    void *data;
    int64_t rows, row_bytes;
    int last_reader; /* after that step it is free for another */
} Buffer;

/* float32 [..., width]. */
typedef struct {
    Buffer *buffer;
    int64_t rows, width;
    const int64_t *leading; /* the sizes of the axes before the last */
    int leading_rank;
} Value;

static inline void *row_in(const Buffer *buffer, int64_t row) { return (char *)buffer->data + row * buffer->row_bytes; }
static inline float *row_of(const Value *value, int64_t row) { return row_in(value->buffer, row); }

typedef struct Chain Chain;
typedef struct Plan Plan;

/* A kind of step. `settings` lasts as long as the node, and `job` for one run. Both start as zeros. */
typedef struct {
    const char *name;
    size_t settings_size, job_size;
    bool (*create)(Chain *, Node *, void *settings);
    bool (*plan)(Plan *, Node *, const void *settings, void *job);
    void (*destroy)(void *settings); /* may be NULL */
} Kind;

extern const Kind ADD, ATTENTION, CONVOLVE, EXPERTS, GATE, LINEAR, LOG, LOOKUP, NORM, RECUR, ROTATE, SOFTPLUS, SUM;

/* While a step is made. Each function reads the attribute `name`, which holds an index. */

const Isa *isa_of(const Chain *);
/* One of the node's inputs, or an earlier step's result. */
int operand(Chain *, Node *, const char *name);
/* The same, or -1. */
int optional_operand(Chain *, Node *, const char *name);
/* One of the node's inputs, or -1. */
int input_named(Chain *, Node *, const char *name);
/* One of the node's outputs, which no other step may write. */
int output_named(Chain *, Node *, const char *name);
/* A constant float32 [count], or NULL. */
const float *vector_named(Chain *, Node *, const char *name, int64_t *count);

/* While it is planned. */

bool read_value(Plan *, Node *, int operand, Value *);
/* The step's result, which has the leading axes of `like`. */
bool make_result(Plan *, Node *, const Value *like, int64_t width, Value *);
Buffer *make_scratch(Plan *, Node *, int64_t rows, int64_t row_bytes);
enum { MAX_PHASES = 4, MAX_BUFFERS = 6 }; /* of a step */
void add_phase(Plan *, Phase);
