/* Memory for weights. A step reads all of them, so they lie together, in huge pages where the system has those. */
#pragma once

#include <stddef.h>

typedef struct Slab Slab;

/* Zeros, or NULL. */
char *take_from_slab(size_t bytes, Slab **slab);
void leave_slab(Slab *slab);

/* Some bytes if they are a file's, and otherwise nothing. */
typedef struct {
    const void *start;
    size_t bytes;
} Mapping;

Mapping mapping_of(const void *data, size_t bytes);
/* Stop holding them in this process's memory. Reading them again brings them back. */
void let_go(const Mapping *mapping);
