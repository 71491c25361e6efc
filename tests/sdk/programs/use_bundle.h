/* Open a bundle, and use most of what a request can ask for. Returns the first failure, and a hash of the output. */
#pragma once

#include "qsample.h"

static qsample_error use_bundle(const char *folder, uint64_t *hash) {
    static const qsample_setting OPTIONS[] = {{"slots", "2"}, {"threads", "1"}, {NULL, NULL}};
    static const qsample_setting PARAMETERS[] = {
        {"seed", "1"},          {"max_tokens", "3"},    {"min_tokens", "2"},       {"logprobs", "2"},
        {"logit_bias", "70=2"}, {"logit_bias", "71=2"}, {"stop", "never"},         {"bad_words", "ab"},
        {"top_k", "40"},        {"dry_multiplier", "1"}, {"thinking_token_budget", "1"}, {NULL, NULL}};
    const qsample_message messages[] = {{"system", "Be brief."}, {"user", "Hi <turn> é"}};
    qsample_model *model;
    qsample_error error;
    qsample_open(folder, OPTIONS, &model, &error);
    *hash = 0;
    for (int turn = 0; turn < 2 && !error.code; turn++) { /* the second goes on from the cache */
        qsample_request *request;
        qsample_piece piece = {0};
        qsample_submit_messages(model, messages, 2, PARAMETERS, &request, &error);
        while (!error.code && !piece.finish_reason && !qsample_read(request, &piece, &error)) {
            *hash = *hash * 1000003 + (uint64_t)piece.id * 31 + piece.text_length + 7 * piece.reasoning_length;
        }
    }
    qsample_close(model);
    return error;
}
