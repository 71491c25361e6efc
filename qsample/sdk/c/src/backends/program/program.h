/* A bundle's program on the CPU kernels, with no runtime around them. opening.c makes it, and steps.c runs it. */
#pragma once

#include "backends/backend.h"
#include "operator.h"
#include "pages.h"
#include "tensors.h"

enum { IMAGE_INPUTS = 2, HISTORY_STATES = 4 };

typedef struct {
    Backend backend;
    Threads *threads;
    Kernel chain, sampler;
    Pages pages;
    Named *tensors;

    Array *by_token[IMAGE_INPUTS]; /* zeros with a row for each token, or NULL if the model takes no images */
    Named *history[HISTORY_STATES];
    Array *mask_index, *tokens, *status, *logprobs, *top_ids, *top_logprobs; /* these have a row for each run */
    const Column *slots_mask, *prompt_length;
    Run *runs;
    int32_t *ids;
} Program;

/* The most tokens of one step. */
static inline int32_t step_room(const Backend *backend) { return backend->max_chunk + backend->slots; }

bool step_program(Backend *backend, const Chunk *chunks, int count, Draw *draws, qsample_error *error);
bool rewind_program(Backend *backend, int32_t slot, History history, qsample_error *error);
bool copy_program(Backend *backend, int32_t source, int32_t target, int32_t length, qsample_error *error);
bool clear_program(Backend *backend, int32_t slot, bool has_failed, qsample_error *error);
