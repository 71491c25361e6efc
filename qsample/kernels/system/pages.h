/* The system's pages that lie wholly within some bytes. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    void *start;
    size_t bytes; /* 0 if there are none */
} WholePages;

static inline WholePages whole_pages(const void *start, size_t bytes, uintptr_t page_bytes) {
    uintptr_t first = (uintptr_t)start, end = (first + bytes) / page_bytes * page_bytes;
    first += -first % page_bytes;
    return (WholePages){(void *)first, first < end ? end - first : 0};
}
