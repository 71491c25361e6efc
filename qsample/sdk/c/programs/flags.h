/* qsample-run's command line. */
#pragma once

#include <stdbool.h>

#include "qsample.h"

/* A list of settings that grows, and always has its end. */
typedef struct {
    qsample_setting *items;
    size_t count;
} Settings;

typedef struct {
    const char *model, *prompt, *input;
    bool is_chat, as_json;
    Settings options, parameters;
} Flags;

/* Print "Error: " and a message, and end the program. */
_Noreturn void stop(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Memory that a call has just returned. The program ends if there was none. */
void *needed(void *memory);

/* These copy the strings. */
void add_setting(Settings *settings, const char *name, const char *value);
void free_settings(Settings *settings);

Flags read_flags(int count, char **arguments);
