/* replay BUNDLE: the engine, with a step that draws given tokens.
 *
 * Each line of the input is {"ids": [...], "chat": bool, "prompt": text, "parameters": [[name, value], ...]}.
 * A request that has not ended by its last id is cancelled.
 * Each line of the output has that request's pieces, as [text, reasoning, finish reason] with the texts in hex. */
#include <stdio.h>
#include <stdlib.h>

#include "engine/model.h"

static const cJSON *next_id;

static bool draw_next(Backend *backend, const Chunk *chunks, int count, Draw *draws, qsample_error *error) {
    (void)backend, (void)chunks, (void)count, (void)error;
    draws[0] = (Draw){.status = DRAWN, .id = next_id->valueint};
    next_id = next_id->next;
    return true;
}

static void print_hex(const char *text, size_t length) {
    printf("\"");
    for (size_t at = 0; at < length; at++) printf("%02x", (unsigned char)text[at]);
    printf("\", ");
}

static bool replay(qsample_model *model, const cJSON *line, qsample_error *error) {
    qsample_setting parameters[32] = {0}, *last = parameters;
    FOR_EACH(pair, member(line, "parameters")) {
        *last++ = (qsample_setting){pair->child->valuestring, pair->child->next->valuestring};
    }
    qsample_request *request;
    qsample_piece piece = {0};
    if (cJSON_IsTrue(member(line, "chat"))) {
        qsample_submit_messages(model, &(qsample_message){"user", "Hi"}, 1, parameters, &request, error);
    } else {
        qsample_submit_text(model, as_string(member(line, "prompt"), ""), parameters, &request, error);
    }
    next_id = member(line, "ids")->child;
    for (const char *before = "["; !error->code && !piece.finish_reason; before = ", ") {
        if (!next_id) qsample_cancel(request);
        qsample_read(request, &piece, error);
        printf("%s[", before);
        print_hex(piece.text, piece.text_length);
        print_hex(piece.reasoning, piece.reasoning_length);
        printf("\"%s\"]", piece.finish_reason ? piece.finish_reason : "");
    }
    puts("]");
    qsample_release(request);
    return !error->code;
}

int main(int count, char **arguments) {
    static char text[1 << 16];
    qsample_model *model;
    qsample_error error;
    if (!qsample_open(arguments[count - 1], NULL, &model, &error)) model->backend->step = draw_next;
    while (!error.code && fgets(text, sizeof text, stdin)) {
        cJSON *line = cJSON_Parse(text);
        replay(model, line, &error);
        cJSON_Delete(line);
    }
    fputs(error.message, stderr);
    qsample_close(model);
    return error.code;
}
