/* many_threads BUNDLE: threads that submit, read, cancel and abandon requests on two models at once.
 *
 * Request N has the seed N. Each that is read to its end prints a line: N, its finish reason, and its ids. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "qsample.h"

enum { THREADS = 6, ROUNDS = 8 };

static qsample_model *models[2];

static void check(qsample_code code, const qsample_error *error) {
    if (!code) return;
    fprintf(stderr, "%s\n", error->message);
    abort();
}

static qsample_request *submit(qsample_model *model, int number) {
    char seed[16], content[32];
    snprintf(seed, sizeof seed, "%d", number);
    snprintf(content, sizeof content, "Question %d", number % 5);
    qsample_setting parameters[] = {{"seed", seed},         {"max_tokens", "24"},
                                    {"ignore_eos", "true"}, {"frequency_penalty", "0.5"},
                                    {"logit_bias", "70=2"}, {"logit_bias", number % 2 ? "80=2" : NULL},
                                    {"stop", "never seen"}, {NULL, NULL}};
    qsample_request *request;
    qsample_error error;
    check(qsample_submit_messages(model, &(qsample_message){"user", content}, 1, parameters, &request, &error), &error);
    return request;
}

static void *cancel(void *request) {
    qsample_cancel(request);
    return NULL;
}

static void *work(void *first) {
    int thread = *(int *)first;
    for (int number = thread * ROUNDS; number < (thread + 1) * ROUNDS; number++) {
        qsample_model *model = models[thread == 0];
        qsample_request *request = submit(model, number), *abandoned = submit(model, number);
        qsample_piece piece = {0};
        qsample_error error;
        pthread_t canceller;
        char ids[256] = "";
        for (int at = 0, length = 0; !piece.finish_reason; at++) {
            check(qsample_read(request, &piece, &error), &error);
            if (piece.id >= 0) length += snprintf(ids + length, sizeof ids - (size_t)length, " %d", piece.id);
            if (at == 0 && number % 4 == 1) pthread_create(&canceller, NULL, cancel, request);
            if (at == 0 && number % 4 == 2) qsample_cancel(request);
            if (at == 0 && number % 3) qsample_release(abandoned); /* closing the model frees the others */
        }
        if (number % 4 == 1) pthread_join(canceller, NULL);
        printf("%d %s%s\n", number, piece.finish_reason, ids);
        qsample_release(request);
    }
    return NULL;
}

int main(int count, char **arguments) {
    const qsample_setting options[] = {{"slots", "3"}, {"threads", "2"}, {NULL, NULL}};
    pthread_t threads[THREADS];
    int numbers[THREADS];
    qsample_error error;
    for (int at = 0; at < 2; at++) check(qsample_open(arguments[count - 1], options, &models[at], &error), &error);
    for (int at = 0; at < THREADS; at++) {
        numbers[at] = at;
        pthread_create(&threads[at], NULL, work, &numbers[at]);
    }
    for (int at = 0; at < THREADS; at++) pthread_join(threads[at], NULL);
    for (int at = 0; at < 2; at++) qsample_close(models[at]);
}
