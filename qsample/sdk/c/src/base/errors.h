/* How a function reports a failure: it returns false or NULL, and its caller's `qsample_error` says why. */
#pragma once

#include <stdbool.h>

#include "qsample.h"

/* Keeps the first failure if there are several, and returns false. `error` is never NULL within the library. */
bool refuse(qsample_error *error, qsample_code code, const char *format, ...) __attribute__((format(printf, 3, 4)));
bool out_of_memory(qsample_error *error);
/* Zeroed, for `free`. */
void *new_zeros(size_t count, size_t size, qsample_error *error);
