/* qsample-run: `qsample generate` with no Python. */
#include <cJSON.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "prompts.h"

typedef struct {
    double began, first_token_at;
    int tokens, prompt_tokens, cached_tokens, at_the_context;
} Pace;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* Write bytes as they stand within a JSON string. cJSON's strings would end at a zero, which a model can write. */
static void print_escaped(const char *text, size_t length) {
    for (const char *byte = text; byte < text + length; byte++) {
        if (*byte == '"' || *byte == '\\' || *byte == '\n') printf("\\%c", *byte == '\n' ? 'n' : *byte);
        else if ((unsigned char)*byte < ' ') printf("\\u%04x", *byte);
        else putchar(*byte);
    }
}

static cJSON *json_number(float value) {
    return needed(isinf(value) ? cJSON_CreateRaw("-Infinity") : cJSON_CreateNumber(value));
}

/* What --json prints of a request besides its text. */
typedef struct {
    cJSON *ids, *logprobs, *top_logprobs;
    char *reasoning;
    size_t reasoning_length;
} Collected;

static void collect(Collected *all, const qsample_piece *piece) {
    all->reasoning = needed(realloc(all->reasoning, all->reasoning_length + piece->reasoning_length + 1));
    memcpy(all->reasoning + all->reasoning_length, piece->reasoning, piece->reasoning_length);
    all->reasoning_length += piece->reasoning_length;
    cJSON_AddItemToArray(all->ids, needed(cJSON_CreateNumber(piece->id)));
    cJSON_AddItemToArray(all->logprobs, json_number(piece->logprob));
    if (!piece->candidate_count) return;
    cJSON *top = needed(cJSON_CreateObject());
    for (size_t at = 0; at < piece->candidate_count; at++) {
        char id[16];
        snprintf(id, sizeof id, "%d", piece->candidates[at].id);
        cJSON_AddItemToObject(top, id, json_number(piece->candidates[at].logprob));
    }
    cJSON_AddItemToArray(all->top_logprobs, top);
}

/* This deletes the list. */
static void print_list(const char *key, cJSON *list, bool is_wanted) {
    char *text = needed(cJSON_PrintUnformatted(list));
    printf(", \"%s\": %s", key, is_wanted ? text : "null");
    cJSON_free(text);
    cJSON_Delete(list);
}

static void print_string(const char *key, const char *text, size_t length) {
    printf(", \"%s\": %s", key, length ? "\"" : "null");
    print_escaped(text, length);
    if (length) putchar('"');
}

static void print_rest_of_json(Collected *all, const Job *job, const char *finish_reason, const qsample_error *error) {
    qsample_progress progress = qsample_get_progress(job->request);
    putchar('"');
    print_list("token_ids", all->ids, true);
    printf(", \"finish_reason\": \"%s\", \"seed\": %llu", error->code ? "error" : finish_reason,
           (unsigned long long)progress.seed);
    print_list("logprobs", all->logprobs, job->has_logprobs);
    print_list("top_logprobs", all->top_logprobs, all->top_logprobs->child);
    print_string("error", error->message, strlen(error->message));
    print_string("reasoning", all->reasoning, all->reasoning_length);
    printf(", \"cached_tokens\": %d}", progress.cached_tokens);
    free(all->reasoning);
}

/* Print a request's output as it arrives: its text to standard output, and its reasoning to standard error. */
static qsample_error print_output(const Job *job, bool as_json, int32_t context, Pace *pace) {
    qsample_error error = {0};
    qsample_piece piece = {0};
    Collected all = {0};
    bool is_reasoning = false;
    if (as_json) {
        all =
            (Collected){needed(cJSON_CreateArray()), needed(cJSON_CreateArray()), needed(cJSON_CreateArray()), NULL, 0};
        fputs("{\"text\": \"", stdout);
    }
    while (!piece.finish_reason && !qsample_read(job->request, &piece, &error)) {
        if (!pace->tokens++) pace->first_token_at = now();
        if (as_json) {
            print_escaped(piece.text, piece.text_length);
            collect(&all, &piece);
            continue;
        }
        is_reasoning |= fwrite(piece.reasoning, 1, piece.reasoning_length, stderr) > 0;
        if (is_reasoning && piece.text_length) fputs("\n\n", stderr), is_reasoning = false;
        fwrite(piece.text, 1, piece.text_length, stdout);
        if (fflush(stdout)) stop(1, "cannot write the output");
    }
    if (as_json) print_rest_of_json(&all, job, piece.finish_reason, &error);
    if (putchar('\n') < 0 || fflush(stdout)) stop(1, "cannot write the output");

    qsample_progress progress = qsample_get_progress(job->request);
    pace->prompt_tokens += progress.prompt_tokens;
    pace->cached_tokens += progress.cached_tokens;
    pace->at_the_context += !error.code && !strcmp(piece.finish_reason, "length") &&
                            progress.prompt_tokens + progress.output_tokens >= context;
    return error;
}

static void print_pace(const Pace *pace, size_t jobs, int32_t context) {
    if (!pace->tokens) return;
    bool is_decoding = jobs == 1 && pace->tokens > 1; /* else the prompts' time counts too */
    double rate = (pace->tokens - is_decoding) / (now() - (is_decoding ? pace->first_token_at : pace->began));
    fprintf(stderr, "%d token%s, %.1f tokens/s, first after %.2f s", pace->tokens, pace->tokens > 1 ? "s" : "", rate,
            pace->first_token_at - pace->began);
    if (pace->cached_tokens) {
        fprintf(stderr, ", %d of %d prompt tokens reused", pace->cached_tokens, pace->prompt_tokens);
    }
    fputs("\n", stderr);
    if (pace->at_the_context) {
        fprintf(stderr, "The context of %d tokens ended %d of the outputs. --max-context sets its size.\n", context,
                pace->at_the_context);
    }
}

int main(int count, char **arguments) {
    Flags flags = read_flags(count, arguments);
    qsample_model *model;
    qsample_request *unused;
    qsample_error error;
    if (qsample_open(flags.model, flags.options.items, &model, &error)) stop(1, "%s", error.message);
    qsample_details details = qsample_describe(model);
    if (!flags.as_json && !details.takes_text && qsample_submit_text(model, "", NULL, &unused, &error)) {
        stop(1, "%s\nWith --json, it prints ids.", error.message);
    }

    Pace pace = {.began = now()};
    Jobs jobs = submit_prompts(model, &flags);
    int status = 0;
    for (const Job *job = jobs.items; job < jobs.items + jobs.count; job++) {
        error = print_output(job, flags.as_json, details.max_context, &pace);
        if (error.code && job->line) {
            fprintf(stderr, "Error: %s, line %d: %s\n", flags.input, (int)job->line, error.message);
        } else if (error.code) {
            fprintf(stderr, "Error: %s\n", error.message);
        }
        status |= error.code != QSAMPLE_OK;
        qsample_release(job->request);
    }
    print_pace(&pace, jobs.count, details.max_context);
    qsample_close(model);
    free(jobs.items);
    free_settings(&flags.options);
    free_settings(&flags.parameters);
    return status;
}
