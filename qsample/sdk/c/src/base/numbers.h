/* Numbers as people type them, whatever the process's locale. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* False unless all of `text`, but for spaces around it, is one finite decimal number. */
bool read_number(const char *text, double *number);
/* False unless it is an integer from -2^63 to 2^64 - 1. A negative one wraps round. */
bool read_integer(const char *text, uint64_t *number);
