/* A chat in a terminal: qsample-chat BUNDLE. Each turn goes on from the cache of the one before. */
#include <qsample.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv) {
    static qsample_message messages[1000];
    static char line[1 << 16];
    const qsample_setting sampling[] = {{"temperature", "0.7"}, {"max_tokens", "512"}, {NULL, NULL}};
    qsample_model *model;
    qsample_error error;
    qsample_open(argc > 1 ? argv[1] : ".", NULL, &model, &error);

    for (size_t count = 0; !error.code && count < 1000 && fgets(line, sizeof line, stdin);) {
        qsample_request *request;
        qsample_piece piece = {0};
        line[strcspn(line, "\r\n")] = 0;
        messages[count++] = (qsample_message){"user", strdup(line)};
        if (qsample_submit_messages(model, messages, count, sampling, &request, &error)) break;
        while (!piece.finish_reason && !qsample_read(request, &piece, &error)) {
            fputs(piece.text, stdout);
            fflush(stdout);
        }
        puts("");
        messages[count++] = (qsample_message){"assistant", strdup(qsample_get_progress(request).text)};
        qsample_release(request);
    }
    if (error.code) fprintf(stderr, "Error: %s\n", error.message);
    qsample_close(model);
    return error.code;
}
