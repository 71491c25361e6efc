/* Put a conversation's prompt together from the rows of a chat table (see docs/reference/text-tables.md). */
#pragma once

#include <time.h>

#include "tokenizer.h"

typedef struct {
    const char *role;
    Bytes content; /* guarded */
    size_t index;  /* among the caller's messages */
} Message;

/* Whether a table's rows have the right form, and are few enough. */
bool are_turns_valid(const cJSON *table);
/* Append the guarded prompt, or refuse a conversation that the table does not cover. */
bool add_turns(const cJSON *table, const Message *messages, size_t count, const struct tm *now, Bytes *prompt,
               qsample_error *error);
