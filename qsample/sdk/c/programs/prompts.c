#include "prompts.h"

#include <cJSON.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <windows.h>
#endif

static bool has_setting(const Settings *settings, const char *name) {
    for (size_t at = 0; at < settings->count; at++) {
        if (!strcmp(settings->items[at].name, name)) return true;
    }
    return false;
}

static bool takes_texts(const char *name) {
    return !strcmp(name, "stop") || !strcmp(name, "bad_words") || !strcmp(name, "dry_sequence_breakers");
}

static bool takes_list(const char *name) {
    return takes_texts(name) || !strcmp(name, "stop_token_ids") || !strcmp(name, "suppress_tokens");
}

static bool takes_object(const char *name) { return !strcmp(name, "logit_bias") || !strcmp(name, "extra"); }

/* A setting is a string, so JSON's types are checked here. `key` is NULL unless the value is one of an object's. */
static void add_value(Settings *settings, const char *name, const char *key, const cJSON *value, const char *where) {
    char number[200];
    if (cJSON_IsNumber(value) && !takes_texts(name)) {
        if (!strcmp(name, "seed") && fabs(value->valuedouble) >= 0x1p53) {
            stop(1, "%swrite a seed of 2^53 or more as a string, since a JSON number would lose its last digits",
                 where);
        }
        snprintf(number, sizeof number, "%.150s%s%.17g", key ? key : "", key ? "=" : "", value->valuedouble);
        add_setting(settings, name, number);
    } else if (!key && cJSON_IsString(value)) {
        add_setting(settings, name, value->valuestring);
    } else if (!key && cJSON_IsBool(value) && !takes_texts(name)) {
        add_setting(settings, name, cJSON_IsTrue(value) ? "true" : "false");
    } else {
        stop(1, "%s%s %s", where, name, takes_texts(name) ? "takes only strings" : "has a value of the wrong type");
    }
}

/* A record's other keys override the flags. */
static Settings parameters_of(const cJSON *record, const Settings *of_flags, const char *where) {
    Settings settings = {0};
    for (size_t at = 0; at < of_flags->count; at++) {
        const qsample_setting flag = of_flags->items[at];
        const cJSON *own = cJSON_GetObjectItemCaseSensitive(record, flag.name);
        if (!own || cJSON_IsNull(own) || !strcmp(flag.name, "extra")) add_setting(&settings, flag.name, flag.value);
    }
    for (const cJSON *value = record->child; value; value = value->next) {
        const char *name = value->string;
        if (!strcmp(name, "prompt") || !strcmp(name, "messages") || cJSON_IsNull(value)) continue;
        bool has_items = cJSON_IsArray(value) ? takes_list(name) : cJSON_IsObject(value) && takes_object(name);
        if (!has_items) add_value(&settings, name, NULL, value, where);
        else if (!value->child) add_setting(&settings, name, "");
        for (const cJSON *item = value->child; item; item = item->next) {
            add_value(&settings, name, item->string, item, where);
        }
    }
    return settings;
}

static void submit_list(qsample_model *model, const cJSON *list, const Settings *settings, Job *job,
                        qsample_error *error, const char *where) {
    size_t count = 0, room = (size_t)cJSON_GetArraySize(list) + 1;
    qsample_message *messages = needed(calloc(room, sizeof *messages));
    int32_t *ids = needed(calloc(room, sizeof *ids));
    bool has_messages = cJSON_IsObject(list->child) || !strcmp(list->string, "messages");
    for (const cJSON *item = list->child; item; item = item->next, count++) {
        messages[count].role = cJSON_GetStringValue(cJSON_GetObjectItemCaseSensitive(item, "role"));
        messages[count].content = cJSON_GetStringValue(cJSON_GetObjectItemCaseSensitive(item, "content"));
        ids[count] = item->valueint;
        if (has_messages && !(messages[count].role && messages[count].content && cJSON_GetArraySize(item) == 2)) {
            stop(1, "%seach message must have just a role and a content, both strings", where);
        }
        if (!has_messages && !(cJSON_IsNumber(item) && item->valueint == item->valuedouble)) {
            stop(1, "%sa token id must be an integer", where);
        }
    }
    if (has_messages) qsample_submit_messages(model, messages, count, settings->items, &job->request, error);
    else qsample_submit_ids(model, ids, count, settings->items, &job->request, error);
    free(messages);
    free(ids);
}

static Job submit_record(qsample_model *model, const cJSON *record, const Flags *flags, size_t line,
                         const char *where) {
    const cJSON *prompt = cJSON_GetObjectItemCaseSensitive(record, "prompt");
    const cJSON *messages = cJSON_GetObjectItemCaseSensitive(record, "messages");
    if (!cJSON_IsObject(record) ||
        (prompt ? messages || !(cJSON_IsString(prompt) || cJSON_IsArray(prompt)) : !cJSON_IsArray(messages))) {
        stop(1, "%sexpected a JSON object with either \"prompt\", which is text or ids, or \"messages\"", where);
    }
    Settings settings = parameters_of(record, &flags->parameters, where);
    Job job = {.line = line, .has_logprobs = has_setting(&settings, "logprobs")};
    qsample_error error;
    if (!cJSON_IsString(prompt)) {
        submit_list(model, prompt ? prompt : messages, &settings, &job, &error, where);
    } else if (flags->is_chat) {
        qsample_message message = {"user", prompt->valuestring};
        qsample_submit_messages(model, &message, 1, settings.items, &job.request, &error);
    } else {
        qsample_submit_text(model, prompt->valuestring, settings.items, &job.request, &error);
    }
    if (error.code) stop(1, "%s%s", where, error.message);
    free_settings(&settings);
    return job;
}

static FILE *open_input(const char *path) {
    if (!strcmp(path, "-")) return stdin;
#ifdef _WIN32
    static wchar_t wide[1 << 15];
    MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, sizeof wide / sizeof *wide);
    return _wfopen(wide, L"rb");
#else
    return fopen(path, "rb");
#endif
}

static char *read_input(const char *path) {
    FILE *file = open_input(path);
    char *text = NULL;
    size_t length = 0;
    for (size_t room = 1 << 16; file && !feof(file) && !ferror(file); room *= 2) {
        text = needed(realloc(text, room + 1));
        length += fread(text + length, 1, room - length, file);
        text[length] = 0;
    }
    if (!file || ferror(file)) stop(1, "cannot read %s: %s", path, strerror(errno));
    if (strlen(text) < length) stop(1, "%s is not UTF-8. Save it as that.", path);
    fclose(file);
    return text;
}

/* cJSON would cut a string short at this escape. */
static bool has_zero(const char *line) {
    for (; (line = strchr(line, '\\')) && line[1]; line += 2) {
        if (!strncmp(line, "\\u0000", 6)) return true;
    }
    return false;
}

Jobs submit_prompts(qsample_model *model, const Flags *flags) {
    Jobs jobs = {0};
    if (flags->prompt) {
        cJSON *record = needed(cJSON_CreateObject());
        needed(cJSON_AddStringToObject(record, "prompt", flags->prompt));
        jobs.items = needed(malloc(sizeof *jobs.items));
        jobs.items[jobs.count++] = submit_record(model, record, flags, 0, "");
        cJSON_Delete(record);
        return jobs;
    }
    char *text = read_input(flags->input), where[400];
    size_t number = 0;
    for (char *line = text, *next; *line; line = next) {
        next = line + strcspn(line, "\n");
        if (*next) *next++ = 0;
        snprintf(where, sizeof where, "%.300s, line %d: ", flags->input, (int)++number);
        if (!line[strspn(line, " \t\r")]) continue;
        if (has_zero(line)) stop(1, "%sa string cannot hold the character U+0000", where);
        cJSON *record = cJSON_ParseWithOpts(line, NULL, true);
        jobs.items = needed(realloc(jobs.items, (jobs.count + 1) * sizeof *jobs.items));
        jobs.items[jobs.count++] = submit_record(model, record, flags, number, where);
        cJSON_Delete(record);
    }
    free(text);
    if (!jobs.count) stop(1, "%s has no prompts", flags->input);
    return jobs;
}
