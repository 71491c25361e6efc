#include "program.h"

static void read_draws(const Program *program, int count, Draw *draws) {
    for (int at = 0; at < count; at++) {
        draws[at] = (Draw){.status = ((const int32_t *)program->status->data)[at],
                           .id = ((const int32_t *)program->tokens->data)[at],
                           .logprob = ((const float *)program->logprobs->data)[at]};
        memcpy(draws[at].top_ids, (const int32_t *)program->top_ids->data + at * TOP_LOGPROBS, sizeof draws->top_ids);
        memcpy(draws[at].top_logprobs, (const float *)program->top_logprobs->data + at * TOP_LOGPROBS,
               sizeof draws->top_logprobs);
    }
}

bool step_program(Backend *backend, const Chunk *chunks, int count, Draw *draws, qsample_error *error) {
    Program *program = (Program *)backend;
    int32_t tokens = 0, picked = 0;
    for (int at = 0; at < count; at++) {
        Chunk chunk = chunks[at];
        int32_t end = chunk.start + chunk.count, known = (int32_t)get_cell(program->prompt_length, chunk.slot, 0);
        if (!commit_pages(&program->pages, chunk.slot, end, known, error)) return false;
        program->runs[at] = (Run){.slot = chunk.slot, .start = chunk.start, .count = chunk.count, .picks = end >= known,
                                  .first_row = tokens, .first_pick = picked};
        ((int32_t *)program->mask_index->data)[at] = (int32_t)get_cell(program->slots_mask, chunk.slot, 0);
        memcpy(program->ids + tokens, chunk.ids, (size_t)chunk.count * sizeof *chunk.ids);
        tokens += chunk.count;
        picked += program->runs[at].picks;
    }
    for (int at = 0; at < IMAGE_INPUTS; at++) {
        if (program->by_token[at]) program->by_token[at]->shape[1] = tokens;
    }
    follow_columns(program->tensors);

    FlatStep step = {program->runs, program->ids, count, backend->slots, {1, tokens}, {1, picked}};
    if (!run_kernel(&program->chain, &step, error) || !run_kernel(&program->sampler, &step, error)) return false;
    read_draws(program, count, draws);
    return true;
}

bool rewind_program(Backend *backend, int32_t slot, History history, UNUSED qsample_error *error) {
    for (int at = 0; at < HISTORY_STATES; at++) {
        const Named *state = ((Program *)backend)->history[at];
        char *row = (char *)state->array.data + state->array.bytes / backend->slots * slot;
        write_history(state->name, history, row, state->array.shape[1]);
    }
    return true;
}

bool copy_program(Backend *backend, int32_t source, int32_t target, int32_t length, qsample_error *error) {
    return copy_pages(&((Program *)backend)->pages, source, target, length, error);
}

/* The kernels read nothing past a slot's live length, and begin the rest of its state afresh. */
bool clear_program(Backend *backend, int32_t slot, UNUSED bool has_failed, UNUSED qsample_error *error) {
    discard_pages(&((Program *)backend)->pages, slot);
    return true;
}
