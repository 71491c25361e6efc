#include "slabs.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../node.h"

enum { SLAB_BYTES = 1 << 27, HUGE_PAGE = 1 << 21, WORTH_LETTING_GO = 1 << 17 };

struct Slab {
    char *start;
    size_t bytes, used, users;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Slab *latest;

static Slab *new_slab(size_t bytes) {
    Slab *slab = malloc(sizeof *slab);
    if (!slab) return NULL;
    *slab = (Slab){.bytes = MAX(bytes, SLAB_BYTES) + HUGE_PAGE};
    slab->start = mmap(NULL, slab->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (slab->start == MAP_FAILED) {
        free(slab);
        return NULL;
    }
    slab->used = -(uintptr_t)slab->start % HUGE_PAGE;
#ifdef MADV_HUGEPAGE
    madvise(slab->start, slab->bytes, MADV_HUGEPAGE);
#endif
    return slab;
}

char *take_from_slab(size_t bytes, Slab **slab) {
    char *taken = NULL;
    pthread_mutex_lock(&lock);
    if (!latest || bytes > latest->bytes - latest->used) latest = new_slab(bytes);
    if ((*slab = latest)) {
        taken = latest->start + latest->used;
        latest->used += bytes;
        latest->users++;
    }
    pthread_mutex_unlock(&lock);
    return taken;
}

void leave_slab(Slab *slab) {
    pthread_mutex_lock(&lock);
    if (!--slab->users) {
        if (slab == latest) latest = NULL;
        munmap(slab->start, slab->bytes);
        free(slab);
    }
    pthread_mutex_unlock(&lock);
}

/* ONNX Runtime maps a weights file if it can, and reads it if it cannot. Memory that it was read into would be lost. */
Mapping mapping_of(const void *data, size_t bytes) {
    Mapping mapping = {0};
    FILE *maps = bytes < WORTH_LETTING_GO ? NULL : fopen("/proc/self/maps", "re");
    if (!maps) return mapping;
    unsigned long page = sysconf(_SC_PAGESIZE), first = (uintptr_t)data, last = first + bytes, start, end, inode;
    while (fscanf(maps, "%lx-%lx %*s %*s %*s %lu%*[^\n]", &start, &end, &inode) == 3 && start <= first) {
        if (inode && last <= end) {
            first += -first % page;
            mapping = (Mapping){(void *)first, (last - first) / page * page};
        }
    }
    fclose(maps);
    return mapping;
}

void let_go(const Mapping *mapping) {
    if (mapping->bytes) madvise(mapping->start, mapping->bytes, MADV_DONTNEED);
}
