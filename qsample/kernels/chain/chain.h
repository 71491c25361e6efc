/* qsample.Chain: steps that follow each other in a model, as one node (see docs/targets/native.md).
 *
 * With one token a step, a node of its own would cost more than most steps' arithmetic. Within a chain the threads
 * stay awake. */
#pragma once

#include "../isa/isa.h"
#include "../slots.h"
#include "../team.h"
#include "adapters.h"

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
    int64_t rows, width, stride; /* the stride is in bytes, and is 0 for a constant that every row shares */
    const int64_t *leading; /* the sizes of the axes before the last */
    int leading_rank;
} Value;

static inline void *row_in(const Buffer *buffer, int64_t row) { return (char *)buffer->data + row * buffer->row_bytes; }

static inline float *row_of(const Value *value, int64_t row) {
    return (float *)((char *)value->buffer->data + row * value->stride);
}

/* The same memory, with each row cut into `parts` rows. */
static inline Value in_parts(Value value, int64_t parts) {
    value.rows *= parts;
    value.width /= parts;
    value.stride /= parts;
    return value;
}

/* An operand holds an index as a float. Returns -1 unless it is below `count`. */
static inline int64_t index_below(float index, int64_t count) {
    return index >= 0 && index < (double)count ? (int64_t)index : -1;
}

typedef struct Chain Chain;
typedef struct Plan Plan;

/* A kind of step. `settings` lasts as long as the node, and `job` for one run. Both start as zeros. */
typedef struct {
    const char *name;
    size_t settings_size, job_size;
    bool (*create)(Chain *, Node *, void *settings);
    bool (*plan)(Plan *, Node *, const void *settings, void *job);
    void (*destroy)(void *settings); /* may be NULL */
    bool takes_parts;                /* with the attribute `parts`, it sees each row of its operands as so many rows */
} Kind;

extern const Kind ADD, ANGLES, ARRANGE, ATTENTION, CONVOLVE, EXPERTS, GATE, IDS, LINEAR, LOG, LOOKUP, MAP, NORM, PICK,
    POSITIONS, PUT, RECUR, ROTATE, SOFTMAX, SOFTPLUS, SUM, TAKE, TOP;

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
/* The output that takes a tensor of state after the step. A flat host has none, since it updates state in place. */
int successor_named(Chain *, Node *, const char *name);
SlotInputs slot_inputs(Chain *, Node *);
/* A constant float32 [count], or NULL. */
const float *vector_named(Chain *, Node *, const char *name, int64_t *count);
/* How many adapters the chain has. This one reads no attribute. */
int adapter_count(const Chain *);

/* While it is planned. */

/* The adapter of each row of `x`, or NULL after a failure. */
const Assignment *assignment_of(Plan *, Node *, const Value *x);
bool read_value(Plan *, Node *, int operand, Value *);
/* An operand with the rows of `like`, or a constant [width], which all of those rows then share. */
bool read_beside(Plan *, Node *, int operand, const Value *like, Value *);
/* The slots of a step whose operands are shaped `like` [slots, tokens, width]. */
bool read_slots_of(Node *, SlotInputs, const Value *like, Slots *);
/* The job of the step whose result is `operand`, or NULL unless that step is of this kind. */
const void *job_of(const Plan *, int operand, const Kind *);
/* The step's result, which has the leading axes of `like`. */
bool make_result(Plan *, Node *, const Value *like, int64_t width, Value *);
Buffer *make_scratch(Plan *, Node *, int64_t rows, int64_t row_bytes);
enum { MAX_PHASES = 4, MAX_BUFFERS = 6 }; /* of a step */
void add_phase(Plan *, Phase);
