/* A program's caches, in the pages that kernels/chain/caches.h describes.
 *
 * Each slot has addresses of its own for all the pages that it can need, and only those that it writes take memory.
 * A layer that has a window uses a few pages in turn. */
#pragma once

#include "bundle/bundle.h"
#include "kernels/hosts/standalone.h"

enum { MOST_GROUPS = 16, KEPT_BEHIND = MAX_CHUNK /* the positions before a window that a slot can go back to */ };

/* Layers whose heads have one size and one window. */
typedef struct {
    int64_t head_size, window, blocks;
    int64_t page_bytes, pages_a_slot;
    Array memory, table;
} PageGroup;

typedef struct {
    PageGroup groups[MOST_GROUPS];
    int count;
    int32_t *committed; /* by slot: how many of its first segments have memory */
} Pages;

/* Where a layer's heads are. */
typedef struct {
    int group;
    int64_t first_block;
} Place;

/* Whether an operation writes a cache. */
bool has_cache(const cJSON *operation);
/* Give such an operation its blocks. It is the operand `result` among `operations`. False if it makes no sense. */
bool place_layer(Pages *pages, const cJSON *operations, const cJSON *operation, int64_t result, Place *place);
/* Once every layer has its place. `cache_type` is "float32", "float16" or "int8". */
bool reserve_pages(Pages *pages, int32_t slots, int32_t context, const char *cache_type, qsample_error *error);
void close_pages(Pages *pages);

/* Let a slot write its positions up to `end`. It will have at least `known` tokens. */
bool commit_pages(Pages *pages, int32_t slot, int32_t end, int32_t known, qsample_error *error);
/* Give an empty slot the pages that hold another's first `length` positions. */
bool copy_pages(Pages *pages, int32_t source, int32_t target, int32_t length, qsample_error *error);
void discard_pages(Pages *pages, int32_t slot);
bool has_window(const Pages *pages);
