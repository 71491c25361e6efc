/* Asking memory for weights before they are needed. */
#pragma once

#include <stdbool.h>

/* Weights that bypass the caches leave the rest of the program there. That has been measured on AMD's CPUs only. */
static inline bool gains_by_bypassing(void) {
#if defined(__x86_64__)
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

/* A fleeting line will be read soon, and never again. */
static inline __attribute__((always_inline)) void fetch_line(const void *line, bool is_fleeting) {
    if (is_fleeting) __builtin_prefetch(line, 0, 0);
    else __builtin_prefetch(line, 0, 2);
}
