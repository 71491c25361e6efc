/* For each folder on a line of the input: open it, run two requests together, and print their ids or the failure.
 * The arguments are options, as names and values in turn. */
#include <stdio.h>
#include <string.h>

#include "qsample.h"

enum { MOST_OPTIONS = 8 };

static void generate(qsample_model *model, qsample_error *error) {
    static const int32_t PROMPT[] = {5, 9, 30, 5, 9, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23};
    const qsample_setting parameters[][8] = {
        {{"seed", "1"}, {"max_tokens", "4"}, {"logprobs", "2"}, {"frequency_penalty", "2"}, {"suppress_tokens", "9"}},
        {{"seed", "2"}, {"max_tokens", "4"}, {"top_k", "5"}, {"logit_bias", "7=1"}, {"logit_bias", "8=2"}},
    };
    qsample_request *requests[2];
    for (int at = 0; at < 2; at++) {
        if (qsample_submit_ids(model, PROMPT + at, at ? 3 : 18, parameters[at], &requests[at], error)) return;
    }
    for (int at = 0; at < 2; at++) {
        for (qsample_piece piece = {0}; !piece.finish_reason; printf("%d ", piece.id)) {
            if (qsample_read(requests[at], &piece, error)) return;
        }
    }
}

int main(int count, char **arguments) {
    qsample_setting options[MOST_OPTIONS + 1] = {0};
    for (int at = 0; at < MOST_OPTIONS && 2 * at + 2 < count; at++) {
        options[at] = (qsample_setting){arguments[2 * at + 1], arguments[2 * at + 2]};
    }
    for (char folder[4096]; fgets(folder, sizeof folder, stdin); fflush(stdout)) {
        folder[strcspn(folder, "\n")] = 0;
        qsample_model *model;
        qsample_error error;
        if (!qsample_open(folder, options, &model, &error)) generate(model, &error);
        printf("\t%d\t%s\n", error.code, error.code ? error.message : qsample_describe(model).backend);
        qsample_close(model);
    }
    return 0;
}
