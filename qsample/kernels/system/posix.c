#ifndef _WIN32
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#include "system.h"

void *reserve_addresses(size_t bytes) {
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

void release_addresses(void *start, size_t bytes) { munmap(start, bytes); }

/* Advise the system about its pages that lie wholly within a part. */
static void advise(void *start, size_t bytes, int advice) {
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE), first = (uintptr_t)start, end = (first + bytes) / page * page;
    first += -first % page;
    if (first < end) madvise((void *)first, end - first, advice);
}

bool commit_memory(void *start, size_t bytes, bool will_fill) {
    advise(start, bytes, will_fill ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    return true;
}

void discard_memory(void *start, size_t bytes) { advise(start, bytes, MADV_DONTNEED); }

int allowed_threads(void) { return (int)sysconf(_SC_NPROCESSORS_ONLN); }

int default_threads(void) { return allowed_threads(); }
#endif
