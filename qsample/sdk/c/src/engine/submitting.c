/* The public functions that make a request from text, messages or ids. */
#include <stdio.h>

#include "base/utf8.h"
#include "request.h"

/* Check one more string of a prompt, which has `characters` so far. */
static bool check_string(const qsample_model *model, const char *name, const char *text, size_t *characters,
                         qsample_error *error) {
    if (!text) return refuse(error, QSAMPLE_BAD_ARGUMENT, "%s is NULL", name);
    size_t most = (size_t)CHARACTERS_PER_TOKEN * (size_t)model->backend->max_context;
    if (most > MAX_CHARACTERS) most = MAX_CHARACTERS;
    size_t length = strnlen(text, 4 * most + 8), valid = valid_length(text, length);
    if ((*characters += count_characters(text, valid)) > most) {
        return refuse(error, QSAMPLE_TOO_LONG, "the prompt has over %d characters, which cannot fit in the context of "
                      "%d tokens. Shorten it, or use a larger max_context.", (int)most, model->backend->max_context);
    }
    return valid == length ||
           refuse(error, QSAMPLE_BAD_ARGUMENT, "%s is not valid UTF-8 at byte %d", name, (int)valid + 1);
}

static qsample_request *new_request(qsample_model *model, qsample_request **submitted, qsample_error *error) {
    if (submitted) *submitted = NULL;
    if (!model || !submitted) {
        refuse(error, QSAMPLE_BAD_ARGUMENT, "%s is NULL", model ? "request" : "model");
        return NULL;
    }
    qsample_request *request = new_zeros(1, sizeof *request, error);
    if (request) request->model = model, request->slot = -1;
    return request;
}

/* Queue a request whose prompt is in its tokens, unless something has gone wrong. */
static qsample_code submit(qsample_request *request, const qsample_setting *parameters, const Turn *turn,
                           qsample_request **submitted, qsample_error *own, qsample_error *error) {
    if (request && !own->code && prepare_request(request, parameters, turn, own)) {
        qsample_model *model = request->model;
        take_lock(&model->lock);
        request->previous = model->newest;
        *(model->newest ? &model->newest->next : &model->requests) = request;
        model->newest = *submitted = request;
        leave_lock(&model->lock);
    } else if (request) {
        free_request(request);
    }
    return report(own, error);
}

qsample_code qsample_submit_text(qsample_model *model, const char *text, const qsample_setting *parameters,
                                 qsample_request **submitted, qsample_error *error) {
    qsample_error own = {0};
    qsample_request *request = new_request(model, submitted, &own);
    size_t characters = 0;
    if (request && !model->tokenizer) own = model->without_text;
    if (!own.code && check_string(model, "the prompt", text, &characters, &own)) {
        encode_prompt(model->tokenizer, (Span){text, strlen(text)}, &request->tokens, &own);
    }
    return submit(request, parameters, NULL, submitted, &own, error);
}

static bool check_messages(const qsample_model *model, const qsample_message *messages, size_t count,
                           qsample_error *error) {
    size_t characters = 0;
    if (!messages || !count) return refuse(error, QSAMPLE_BAD_ARGUMENT, "messages must not be empty");
    for (size_t at = 0; at < count; at++) {
        char role[48], content[48];
        snprintf(role, sizeof role, "messages[%d].role", (int)at);
        snprintf(content, sizeof content, "messages[%d].content", (int)at);
        if (!check_string(model, role, messages[at].role, &characters, error) ||
            !check_string(model, content, messages[at].content, &characters, error)) {
            return false;
        }
    }
    return true;
}

qsample_code qsample_submit_messages(qsample_model *model, const qsample_message *messages, size_t count,
                                     const qsample_setting *parameters, qsample_request **submitted,
                                     qsample_error *error) {
    qsample_error own = {0};
    qsample_request *request = new_request(model, submitted, &own);
    Turn turn = {0};
    if (request && !model->chat) own = model->without_chat;
    if (!own.code && check_messages(model, messages, count, &own)) {
        encode_messages(model->chat, messages, count, &request->tokens, &turn, &own);
    }
    return submit(request, parameters, &turn, submitted, &own, error);
}

qsample_code qsample_submit_ids(qsample_model *model, const int32_t *ids, size_t count,
                                const qsample_setting *parameters, qsample_request **submitted, qsample_error *error) {
    qsample_error own = {0};
    qsample_request *request = new_request(model, submitted, &own);
    if (count && !ids) refuse(&own, QSAMPLE_BAD_ARGUMENT, "ids is NULL");
    if (count > MAX_POSITION) refuse(&own, QSAMPLE_TOO_LONG, "the prompt has over %d tokens", MAX_POSITION);
    if (!own.code) add_ids(&request->tokens, ids, count);
    return submit(request, parameters, NULL, submitted, &own, error);
}
