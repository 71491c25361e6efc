/* What runs a bundle's steps: the CPU kernels on its program, or ONNX Runtime on one of its graphs.
 *
 * A back end has a number of slots, each with a cache and a penalty state. One thread at a time uses it. */
#pragma once

#include "rows.h"

/* The options of `qsample_open`. A number that was not given is 0, and a string NULL. */
typedef struct {
    const char *backend;  /* as in Python: "native", "onnxruntime", "onnxruntime-cuda" and so on. NULL is "auto" */
    const char *kv_cache; /* "float32", "float16" or "int8" */
    const char *provider_library; /* the file of an ONNX Runtime provider that is a plugin */
    int32_t slots, threads, max_context;
} Options;

/* A slot's next tokens. */
typedef struct {
    int32_t slot, start, count; /* `start` is the position of the first token */
    const int32_t *ids;
} Chunk;

enum { DRAWN = 0, NOTHING_TO_SAMPLE = 1, INVALID_LOGITS = 2, ALL_FORBIDDEN = 3, DRAWN_FROM_TOP = 4, PENDING = 5 };

typedef struct {
    int32_t status, id; /* the status is never PENDING, since the back end runs any dense graph */
    float logprob;
    int32_t top_ids[TOP_LOGPROBS];
    float top_logprobs[TOP_LOGPROBS];
} Draw;

/* A slot's penalty state as if it had been fed only these tokens, all of them a prompt's. */
typedef struct {
    const int32_t *ids;
    int32_t count;
} History;

typedef struct Backend Backend;

struct Backend {
    const char *name;
    int32_t slots, max_context, max_chunk;
    int32_t max_top_k;  /* the largest `top_k` that is not off */
    int32_t max_rewind; /* how many positions a slot can go back from the furthest that it has reached */
    Rows rows;          /* the engine writes these */

    /* Run one step, and write a draw for each chunk. The chunks are in the order of their slots, and none is empty.
     * For every slot, `rows` has its true `start_position`, and its `num_tokens`, which is 0 if it has no chunk. */
    bool (*step)(Backend *, const Chunk *chunks, int count, Draw *draws, qsample_error *);
    /* Go on from the first tokens of a slot's cache: set its penalty state and its `token_state` to hold just those. */
    bool (*rewind)(Backend *, int32_t slot, History history, qsample_error *);
    /* Give an empty slot the first `length` positions of another's cache. NULL if the back end cannot. */
    bool (*copy)(Backend *, int32_t source, int32_t target, int32_t length, qsample_error *);
    /* Forget a slot's cache. It may hold NaN if `has_failed`. The slot's next chunk starts at 0, with `reset`. */
    bool (*clear)(Backend *, int32_t slot, bool has_failed, qsample_error *);
    void (*close)(Backend *);
};

/* The bundle must outlive the back end. Both take `options.slots` as 0 to mean DEFAULT_SLOTS, or what a bundle with a
 * static batch size has. */
enum { DEFAULT_SLOTS = 4 };
Backend *open_program(Bundle *bundle, Options options, qsample_error *error);
/* This exists only in a build with QSAMPLE_WITH_ONNXRUNTIME. With no `options.backend` it takes the CPU's fastest
 * graph, or else a device's. */
Backend *open_graph(Bundle *bundle, Options options, qsample_error *error);

/* Write a slot's row of the state named `name`, for `rewind`. `row` has `width` cells: of uint8_t for
 * `repetition_state` and `presence_state`, and of int32_t for `frequency_state` and `token_state`. */
void write_history(const char *name, History history, void *row, int64_t width);
