/* A step is schedule, run, record. It has a token of each request that decodes, and a chunk that the prompts share. */
#include "request.h"

static bool has_free_slot(const qsample_model *model) {
    for (int32_t at = 0; at < model->backend->slots; at++) {
        if (!model->slots[at].request) return true;
    }
    return false;
}

static size_t pending(const Slot *slot) {
    return slot->request ? slot->request->tokens.length - slot->tokens.length : 0;
}

/* The most tokens that a prompt may bring, if short ones bring all of theirs and the others share the rest equally. */
static size_t prompt_share(const qsample_model *model) {
    size_t room = (size_t)model->backend->max_chunk;
    for (size_t share = 1;;) {
        size_t taken = 0, longer = 0;
        for (const Slot *slot = model->slots; slot < model->slots + model->backend->slots; slot++) {
            if (pending(slot) > share) longer++;
            else if (pending(slot) > 1) taken += pending(slot);
        }
        if (!longer || taken >= room || (room - taken) / longer <= share) return share;
        share = (room - taken) / longer;
    }
}

/* A chunk's ids lie in its slot, since its request may be released while the step runs. */
static bool take_chunk(qsample_model *model, int32_t index, size_t count, Chunk *chunk, qsample_error *error) {
    Slot *slot = &model->slots[index];
    size_t start = slot->tokens.length;
    if (count == pending(slot) && !write_constraints(slot->request, &model->backend->rows, error)) return false;
    add_ids(&slot->tokens, slot->request->tokens.data + start, count);
    if (slot->tokens.length == start) return out_of_memory(error);
    if (slot->reach < slot->tokens.length) slot->reach = slot->tokens.length;
    slot->used_at = model->steps;
    *chunk = (Chunk){index, (int32_t)start, (int32_t)count, slot->tokens.data + start};
    return true;
}

/* Returns how many chunks the step has. */
static int schedule(qsample_model *model) {
    Rows *rows = &model->backend->rows;
    for (qsample_request *request = model->requests; request && has_free_slot(model); request = request->next) {
        if (request->slot >= 0 || has_ended(request)) continue;
        qsample_error failure = {0};
        if (!place_request(model, request, &failure) || !write_parameters(request, rows, &failure)) {
            record_failure(request, &failure);
        }
    }
    int count = 0;
    size_t share = prompt_share(model);
    for (int32_t index = 0; index < model->backend->slots; index++) {
        Slot *slot = &model->slots[index];
        qsample_error failure = {0};
        size_t start = slot->tokens.length, length = pending(slot) < share ? pending(slot) : share;
        if (length && take_chunk(model, index, length, &model->chunks[count], &failure)) count++;
        if (failure.code) record_failure(slot->request, &failure);
        set_input(rows, "start_position", index, (double)start);
        set_input(rows, "num_tokens", index, (double)(slot->tokens.length - start));
        set_input(rows, "reset", index, !start && slot->request);
    }
    return count;
}

/* `failure` is the step's, if it failed as a whole. */
static void record(qsample_model *model, Slot *slot, const Draw *draw, qsample_error failure) {
    if (draw->status == INVALID_LOGITS) refuse(&failure, QSAMPLE_RUN_FAILED, "the logits hold NaN or +inf");
    if (failure.code) forget_cache(slot, true);
    if (!slot->request || (pending(slot) && !failure.code)) return;

    bool is_drawn = draw->status == DRAWN || draw->status == DRAWN_FROM_TOP;
    if (draw->status == ALL_FORBIDDEN) refuse(&failure, QSAMPLE_RUN_FAILED, "every token is forbidden");
    if (!is_drawn || draw->id < 0 || draw->id >= model->bundle.vocab_size) {
        refuse(&failure, QSAMPLE_RUN_FAILED, "the step drew no token, and gave status %d", draw->status);
    }
    if (failure.code) record_failure(slot->request, &failure);
    else record_token(slot->request, draw);
}

void run_step(qsample_model *model) {
    qsample_error failure = {0};
    model->steps++;
    int count = schedule(model);
    if (count) {
        model->is_stepping = true;
        leave_lock(&model->lock);
        model->backend->step(model->backend, model->chunks, count, model->draws, &failure);
        take_lock(&model->lock);
        model->is_stepping = false;
    }
    for (int at = 0; at < count; at++) record(model, &model->slots[model->chunks[at].slot], &model->draws[at], failure);
    wake_all(&model->changed);
}
