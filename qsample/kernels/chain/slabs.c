#include "slabs.h"

#include <stdlib.h>

#include "../node.h"
#include "../system/system.h"

enum { SLAB_BYTES = 1 << 27, HUGE_PAGE = 1 << 21, WORTH_LETTING_GO = 1 << 17 };

struct Slab {
    char *start;
    size_t bytes, used, users;
};

static Lock lock = UNLOCKED;
static Slab *latest;

static Slab *new_slab(size_t bytes) {
    Slab *slab = malloc(sizeof *slab);
    if (!slab) return NULL;
    *slab = (Slab){.bytes = MAX(bytes, SLAB_BYTES) + HUGE_PAGE};
    if (!(slab->start = map_zeros(slab->bytes))) {
        free(slab);
        return NULL;
    }
    slab->used = -(uintptr_t)slab->start % HUGE_PAGE;
    return slab;
}

char *take_from_slab(size_t bytes, Slab **slab) {
    char *taken = NULL;
    take_lock(&lock);
    if (!latest || bytes > latest->bytes - latest->used) latest = new_slab(bytes);
    if ((*slab = latest)) {
        taken = latest->start + latest->used;
        latest->used += bytes;
        latest->users++;
    }
    leave_lock(&lock);
    return taken;
}

void leave_slab(Slab *slab) {
    take_lock(&lock);
    if (!--slab->users) {
        if (slab == latest) latest = NULL;
        release_addresses(slab->start, slab->bytes);
        free(slab);
    }
    leave_lock(&lock);
}

/* ONNX Runtime maps a weights file if it can, and reads it if it cannot. Memory that it was read into would be lost. */
Mapping mapping_of(const void *data, size_t bytes) {
    return bytes >= WORTH_LETTING_GO && can_evict(data, bytes) ? (Mapping){data, bytes} : (Mapping){0};
}

void let_go(const Mapping *mapping) {
    if (mapping->bytes) evict_memory(mapping->start, mapping->bytes);
}
