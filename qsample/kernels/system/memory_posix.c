#include "system.h"

#ifndef _WIN32
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "pages.h"

/* Android has aligned_alloc only from version 9 on. */
void *allocate_aligned(size_t alignment, size_t bytes) {
    void *memory;
    return posix_memalign(&memory, alignment, bytes) ? NULL : memory;
}

void free_aligned(void *memory) { free(memory); }

static void *map(void *place, size_t bytes, int flags) {
    void *start = mmap(place, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

static WholePages pages_within(const void *start, size_t bytes) {
    return whole_pages(start, bytes, (uintptr_t)sysconf(_SC_PAGESIZE));
}

static void advise(const void *start, size_t bytes, int advice) {
    WholePages pages = pages_within(start, bytes);
    if (pages.bytes) madvise(pages.start, pages.bytes, advice);
}

void *map_zeros(size_t bytes) {
    void *start = map(NULL, bytes, 0);
    if (start) commit_memory(start, bytes, true);
    return start;
}

void *reserve_addresses(size_t bytes) { return map(NULL, bytes, MAP_NORESERVE); }
void release_addresses(void *start, size_t bytes) { munmap(start, bytes); }
void evict_memory(const void *start, size_t bytes) { advise(start, bytes, MADV_DONTNEED); }

#ifdef __linux__
bool commit_memory(void *start, size_t bytes, bool will_fill) {
    advise(start, bytes, will_fill ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    return true;
}

void discard_memory(void *start, size_t bytes) { advise(start, bytes, MADV_DONTNEED); }

/* Linux would turn any memory but a file's into zeros. */
bool can_evict(const void *start, size_t bytes) {
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) return false;
    bool is_of_a_file = false;
    unsigned long first = (uintptr_t)start, low, high, inode;
    while (fscanf(maps, "%lx-%lx %*s %*s %*s %lu%*[^\n]", &low, &high, &inode) == 3 && low <= first) {
        is_of_a_file = inode && first + bytes <= high;
    }
    fclose(maps);
    return is_of_a_file;
}
#else
bool commit_memory(void *start, size_t bytes, bool will_fill) {
    (void)start, (void)bytes, (void)will_fill;
    return true;
}

/* Elsewhere than on Linux, MADV_DONTNEED keeps what the pages hold. So new ones take their place. */
void discard_memory(void *start, size_t bytes) {
    WholePages pages = pages_within(start, bytes);
    if (pages.bytes) map(pages.start, pages.bytes, MAP_FIXED | MAP_NORESERVE);
}

bool can_evict(const void *start, size_t bytes) {
    (void)start, (void)bytes;
    return true;
}
#endif
#endif
