#include "pages.h"

#include <stdlib.h>

#include "kernels/chain/caches.h"
#include "kernels/system/system.h"

enum { LARGEST_HEAD = 1 << 12, MOST_BLOCKS = 1 << 16 };

static bool is_attention(const cJSON *operation) { return is_string(member(operation, "kind"), "attention"); }

bool has_cache(const cJSON *operation) { return is_attention(operation) && !member(operation, "writer"); }

static int64_t window_of(const cJSON *operation) { return as_integer(member(operation, "window"), 0, MAX_POSITION, 0); }

bool place_layer(Pages *pages, const cJSON *operations, const cJSON *operation, int64_t result, Place *place) {
    int64_t size = as_integer(member(operation, "size"), 1, LARGEST_HEAD, 0), window = window_of(operation);
    int64_t heads = as_integer(member(operation, "kv_heads"), 1, MOST_BLOCKS, 0);
    for (const cJSON *reader = window ? operations->child : NULL; reader; reader = reader->next) {
        bool reads_it = is_attention(reader) && as_integer(member(reader, "writer"), result, result, -1) == result;
        if (reads_it && window_of(reader) != window) window = 0; /* it looks further back, or less far */
    }
    PageGroup *group = pages->groups, *end = group + pages->count;
    while (group < end && (group->head_size != size || group->window != window)) group++;
    if (!size || !heads || group == pages->groups + MOST_GROUPS) return false;
    if (group == end) pages->groups[pages->count++] = (PageGroup){.head_size = size, .window = window};
    *place = (Place){(int)(group - pages->groups), group->blocks};
    return (group->blocks += heads) <= MOST_BLOCKS;
}

static bool reserve_group(PageGroup *group, int32_t slots, int32_t context, const char *cache_type) {
    int64_t item = !strcmp(cache_type, "float32") ? 4 : !strcmp(cache_type, "float16") ? 2 : 1;
    int64_t of_scales = item == 1 ? 2 * sizeof(float) : 0, segments = divide_up(context, SEGMENT);
    int64_t block_bytes = SEGMENT * ((group->head_size + round_up(group->head_size, GROUP)) * item + of_scales);
    int64_t in_turn = divide_up(group->window + KEPT_BEHIND + MAX_CHUNK, SEGMENT) + 1;
    group->page_bytes = group->blocks * block_bytes;
    group->pages_a_slot = group->window ? MIN(segments, in_turn) : segments;

    int64_t count = slots * group->pages_a_slot, bytes;
    Entry *table = calloc((size_t)(slots * segments), sizeof *table);
    group->table = (Array){table, 0, {slots, segments, 3}, INT32, 3, INPUT};
    if (!table || __builtin_mul_overflow(count, group->page_bytes, &bytes) || bytes > PTRDIFF_MAX / 2) return false;
    for (int64_t at = 0; at < slots * segments; at++) {
        table[at] =
            (Entry){(int32_t)(at / segments * group->pages_a_slot + at % segments % group->pages_a_slot), -1, 0};
    }
    group->memory =
        (Array){reserve_addresses((size_t)bytes), bytes, {count, group->blocks, block_bytes}, UINT8, 3, STATE};
    return group->memory.data;
}

bool reserve_pages(Pages *pages, int32_t slots, int32_t context, const char *cache_type, qsample_error *error) {
    if (!(pages->committed = new_zeros((size_t)slots, sizeof *pages->committed, error))) return false;
    for (int at = 0; at < pages->count; at++) {
        if (reserve_group(&pages->groups[at], slots, context, cache_type)) continue;
        return refuse(error, QSAMPLE_OUT_OF_MEMORY, "there is no room for the caches of %d slots of %d tokens. "
                      "Use fewer slots, or a smaller max_context.", slots, context);
    }
    return true;
}

void close_pages(Pages *pages) {
    for (PageGroup *group = pages->groups; group < pages->groups + pages->count; group++) {
        if (group->memory.data) release_addresses(group->memory.data, (size_t)group->memory.bytes);
        free(group->table.data);
    }
    free(pages->committed);
}

static char *page_of(const PageGroup *group, int32_t slot, int64_t index) {
    return (char *)group->memory.data + (slot * group->pages_a_slot + index) * group->page_bytes;
}

bool commit_pages(Pages *pages, int32_t slot, int32_t end, int32_t known, qsample_error *error) {
    for (int32_t *segment = &pages->committed[slot]; *segment * SEGMENT < end; ++*segment) {
        for (PageGroup *group = pages->groups; group < pages->groups + pages->count; group++) {
            bool is_new = *segment < group->pages_a_slot, will_fill = (*segment + 1) * SEGMENT <= known;
            if (is_new && !commit_memory(page_of(group, slot, *segment), (size_t)group->page_bytes, will_fill)) {
                return out_of_memory(error);
            }
        }
    }
    return true;
}

bool copy_pages(Pages *pages, int32_t source, int32_t target, int32_t length, qsample_error *error) {
    if (!commit_pages(pages, target, length, length, error)) return false;
    for (PageGroup *group = pages->groups; group < pages->groups + pages->count; group++) {
        int64_t count = MIN(pages->committed[target], group->pages_a_slot);
        memcpy(page_of(group, target, 0), page_of(group, source, 0), (size_t)(count * group->page_bytes));
    }
    return true;
}

void discard_pages(Pages *pages, int32_t slot) {
    for (PageGroup *group = pages->groups; group < pages->groups + pages->count; group++) {
        int64_t used = MIN(pages->committed[slot], group->pages_a_slot);
        if (used) discard_memory(page_of(group, slot, 0), (size_t)(used * group->page_bytes));
    }
    pages->committed[slot] = 0;
}

bool has_window(const Pages *pages) {
    for (int at = 0; at < pages->count; at++) {
        if (pages->groups[at].window) return true;
    }
    return false;
}
