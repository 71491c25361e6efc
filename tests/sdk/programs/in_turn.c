/* in_turn BUNDLE: run each line's list of ids to its end before the next is submitted.
 *
 * Each line of the output has the tokens with their log-probabilities, and then how many of the prompt's were cached.
 */
#include <stdio.h>

#include "base/json.h"
#include "qsample.h"

int main(int count, char **arguments) {
    static char line[1 << 16];
    static int32_t ids[1 << 14];
    const qsample_setting parameters[] = {{"seed", "1"},     {"max_tokens", "20"},          {"ignore_eos", "true"},
                                          {"logprobs", "0"}, {"repetition_penalty", "1.3"}, {NULL, NULL}};
    qsample_model *model;
    qsample_error error;
    qsample_open(arguments[count - 1], NULL, &model, &error);
    while (!error.code && fgets(line, sizeof line, stdin)) {
        cJSON *prompt = cJSON_Parse(line);
        qsample_request *request;
        qsample_piece piece = {0};
        size_t length = 0;
        FOR_EACH(id, prompt) ids[length++] = id->valueint;
        cJSON_Delete(prompt);
        if (qsample_submit_ids(model, ids, length, parameters, &request, &error)) break;
        printf("[");
        while (!piece.finish_reason && !qsample_read(request, &piece, &error)) {
            printf("[%d, \"%a\"], ", piece.id, piece.logprob);
        }
        printf("%d]\n", qsample_get_progress(request).cached_tokens);
    }
    fputs(error.message, stderr);
    qsample_close(model);
    return error.code;
}
