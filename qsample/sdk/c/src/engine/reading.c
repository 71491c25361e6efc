/* The public functions of a request that has been submitted. */
#include "request.h"

static size_t pieces_drawn(const qsample_request *request) { return request->drawn.length / sizeof(Drawn); }

/* Copy to the reader's own text what it lacks of the first `end` bytes. Returns how many bytes that was. */
static size_t catch_up(Bytes *read, const Bytes *drawn, size_t end) {
    size_t before = read->length;
    add_bytes(read, string_of(drawn) + before, end - before);
    return read->length - before;
}

static void take_piece(qsample_request *request, qsample_piece *piece) {
    const Drawn *drawn = (const Drawn *)request->drawn.data + request->pieces_read;
    size_t bytes = request->candidate_count * sizeof(qsample_candidate);
    if (bytes) memcpy(request->candidates_read, request->candidates.data + request->pieces_read * bytes, bytes);
    piece->id = drawn->id;
    piece->logprob = drawn->logprob;
    piece->candidates = request->candidates_read;
    piece->candidate_count = drawn->id < 0 ? 0 : request->candidate_count;
    piece->text_length = catch_up(&request->text_read, &request->text, drawn->text_end);
    piece->reasoning_length = catch_up(&request->reasoning_read, &request->reasoning, drawn->reasoning_end);
    piece->text = string_of(&request->text_read) + request->text_read.length - piece->text_length;
    piece->reasoning = string_of(&request->reasoning_read) + request->reasoning_read.length - piece->reasoning_length;
    request->pieces_read++;
    request->tokens_read += drawn->id >= 0;
}

qsample_code qsample_read(qsample_request *request, qsample_piece *piece, qsample_error *error) {
    qsample_error own = {0};
    if (piece) *piece = (qsample_piece){.text = "", .reasoning = "", .id = -1};
    if (!request || !piece) {
        refuse(&own, QSAMPLE_BAD_ARGUMENT, "%s is NULL", request ? "piece" : "request");
        return report(&own, error);
    }
    qsample_model *model = request->model;
    take_lock(&model->lock);
    while (request->pieces_read == pieces_drawn(request) && !has_ended(request)) {
        if (model->is_stepping) await_condition(&model->changed, &model->lock);
        else run_step(model);
    }
    if (request->pieces_read < pieces_drawn(request)) take_piece(request, piece);
    else own = request->failure;
    if (request->pieces_read == pieces_drawn(request)) piece->finish_reason = request->finish_reason;
    if (request->text_read.has_failed || request->reasoning_read.has_failed) out_of_memory(&own);
    leave_lock(&model->lock);
    return report(&own, error);
}

qsample_progress qsample_get_progress(const qsample_request *request) {
    if (!request) return (qsample_progress){.text = ""};
    take_lock(&request->model->lock);
    qsample_progress progress = {request->parameters.seed, (int32_t)request->prompt_length, (int32_t)request->reused,
                                 (int32_t)request->tokens_read, string_of(&request->text_read)};
    leave_lock(&request->model->lock);
    return progress;
}

void qsample_cancel(qsample_request *request) {
    if (!request) return;
    qsample_model *model = request->model;
    take_lock(&model->lock);
    record_cancellation(request);
    wake_all(&model->changed);
    leave_lock(&model->lock);
}

void qsample_release(qsample_request *request) {
    if (!request) return;
    qsample_model *model = request->model;
    take_lock(&model->lock);
    record_cancellation(request);
    *(request->previous ? &request->previous->next : &model->requests) = request->next;
    *(request->next ? &request->next->previous : &model->newest) = request->previous;
    leave_lock(&model->lock);
    free_request(request);
}
