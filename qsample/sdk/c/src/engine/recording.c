/* Record what happens to a request as pieces for its reader. */
#include "request.h"

static void leave_slot(qsample_request *request) {
    if (request->slot >= 0) request->model->slots[request->slot].request = NULL;
    request->slot = -1;
}

void record_failure(qsample_request *request, const qsample_error *failure) {
    request->failure = *failure;
    leave_slot(request);
}

/* False if memory has run out. */
static bool add_piece(qsample_request *request, const Draw *draw, Ending ending, bool *is_stopped) {
    Output *output = request->output;
    if (output && !advance_output(output, draw->id, ending, &request->text, &request->reasoning, is_stopped)) {
        return false;
    }
    for (size_t at = 0; at < request->candidate_count; at++) {
        qsample_candidate candidate = {draw->top_ids[at], draw->top_logprobs[at]};
        add_bytes(&request->candidates, &candidate, sizeof candidate);
    }
    if (request->candidates.has_failed || request->tokens.has_failed) return false;
    Drawn drawn = {draw->id, draw->logprob, request->text.length, request->reasoning.length};
    add_bytes(&request->drawn, &drawn, sizeof drawn);
    return !request->drawn.has_failed && (ending != GOES_ON || spend_token(&request->budget, draw->id));
}

static void record_piece(qsample_request *request, const Draw *draw, Ending ending) {
    static const char *const REASONS[] = {[IS_STOP_TOKEN] = "stop", [IS_LAST] = "length", [IS_CANCELLED] = "cancelled"};
    bool is_stopped = false;
    if (!add_piece(request, draw, ending, &is_stopped)) out_of_memory(&request->failure);
    else request->finish_reason = is_stopped && ending != IS_CANCELLED ? "stop" : REASONS[ending];
    if (has_ended(request)) leave_slot(request);
}

void record_token(qsample_request *request, const Draw *draw) {
    add_id(&request->tokens, draw->id);
    bool is_last = request->tokens.length >= request->max_length;
    record_piece(request, draw, has_id(&request->stop_ids, draw->id) ? IS_STOP_TOKEN : is_last ? IS_LAST : GOES_ON);
}

void record_cancellation(qsample_request *request) {
    if (!has_ended(request)) record_piece(request, &(Draw){.id = -1}, IS_CANCELLED);
}
