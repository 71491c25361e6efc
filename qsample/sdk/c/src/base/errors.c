#include "errors.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "utf8.h"

bool refuse(qsample_error *error, qsample_code code, const char *format, ...) {
    if (error->code != QSAMPLE_OK) return false;
    error->code = code;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);

    /* A message may quote bytes that are no text, or end inside a character. */
    for (char *rest = error->message; *(rest += valid_length(rest, strlen(rest)));) *rest = '?';
    return false;
}

bool out_of_memory(qsample_error *error) { return refuse(error, QSAMPLE_OUT_OF_MEMORY, "out of memory"); }

void *new_zeros(size_t count, size_t size, qsample_error *error) {
    void *zeros = calloc(count ? count : 1, size);
    if (!zeros) out_of_memory(error);
    return zeros;
}
