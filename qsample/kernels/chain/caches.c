#include "caches.h"

#include <string.h>

#include "attention.h"

bool create_caches(Chain *chain, Node *node, int heads, int size, bool writes, CacheInputs *form) {
    *form = (CacheInputs){.heads = heads, .size = size, .storage = AS_FLOAT32, .keys_out = -1, .values_out = -1};
    if (node->host->is_flat) {
        static const char *const NAMES[] = {"float32", "float16", "int8"};
        static const Storage STORAGES[] = {AS_FLOAT32, AS_FLOAT16, AS_INT8};
        int choice = choice_attribute(node, "cache_type", NAMES, LENGTH(NAMES));
        if (choice < 0) return fail(node, "cache_type is missing");
        form->storage = STORAGES[choice];
        form->pages = input_named(chain, node, "pages");
        form->table = input_named(chain, node, "table");
        form->first_block = int_attribute(node, "first_block", 0, MAX_SIZE, 0);
        return true;
    }
    form->is_ring = int_attribute(node, "ring", 0, 1, 0);
    form->keys = input_named(chain, node, "key_cache");
    form->values = input_named(chain, node, "value_cache");
    if (writes) {
        form->keys_out = successor_named(chain, node, "key_cache_out");
        form->values_out = successor_named(chain, node, "value_cache_out");
    }
    return true;
}

static bool plan_rows(Node *node, int64_t slots, Caches *caches) {
    const CacheInputs *form = &caches->form;
    Tensor keys, values;
    if (!get_input(node, form->keys, "key_cache", &keys) || !get_input(node, form->values, "value_cache", &values) ||
        !HAS_FORM(node, &keys, "key_cache", FLOAT32, slots, form->heads, ANY, form->size, GROUP)) {
        return false;
    }
    caches->capacity = keys.shape[2] * GROUP;
    if (!HAS_FORM(node, &values, "value_cache", FLOAT32, slots, form->heads, caches->capacity,
                  round_up(form->size, GROUP))) {
        return false;
    }
    caches->keys = form->keys_out < 0 ? keys.data : (void *)writable(node, &keys, form->keys_out);
    caches->values = form->values_out < 0 ? values.data : (void *)writable(node, &values, form->values_out);
    return caches->keys && caches->values;
}

static bool plan_pages(Node *node, int64_t slots, Caches *caches) {
    const CacheInputs *form = &caches->form;
    int64_t of_scales = form->storage == AS_INT8 ? 2 * sizeof(float) : 0;
    caches->block_bytes = SEGMENT * ((form->size + round_up(form->size, GROUP)) * bytes_of(form->storage) + of_scales);
    Tensor pages, table;
    if (!get_input(node, form->pages, "pages", &pages) || !get_input(node, form->table, "table", &table) ||
        !HAS_FORM(node, &pages, "pages", UINT8, ANY, ANY, caches->block_bytes) ||
        !HAS_FORM(node, &table, "table", INT32, slots, ANY, 3) || !writable_input(node, &pages)) {
        return false;
    }
    if (form->first_block + form->heads > pages.shape[1]) return fail(node, "a page has no room for these heads");
    caches->keys = (char *)pages.data + form->first_block * caches->block_bytes;
    caches->pages = pages.shape[0];
    caches->page_bytes = pages.shape[1] * caches->block_bytes;
    caches->table = table.data;
    caches->capacity = table.shape[1] * SEGMENT;
    return true;
}

bool plan_caches(Node *node, const CacheInputs *form, int64_t slots, Caches *caches) {
    caches->form = *form;
    return node->flat ? plan_pages(node, slots, caches) : plan_rows(node, slots, caches);
}

static bool is_page(const Caches *caches, int32_t page) { return page >= 0 && page < caches->pages; }

bool has_room(const Caches *caches, int64_t slot, int64_t first, int64_t end) {
    if (end > (caches->form.is_ring ? MAX_SIZE : caches->capacity)) return false;
    for (int64_t segment = first / SEGMENT; caches->table && segment * SEGMENT < end; segment++) {
        Entry entry = caches->table[slot * (caches->capacity / SEGMENT) + segment];
        if (!is_page(caches, entry.page) || (entry.split && !is_page(caches, entry.earlier_page)) || entry.split < 0 ||
            entry.split >= SEGMENT || entry.split % GROUP) {
            return false;
        }
    }
    return true;
}

/* Returns the scale, which is NaN unless every value is finite. */
static float round_to_bytes(const Isa *isa, const float *x, int count, int8_t *out) {
    _Alignas(LINE) char rounded[MAX_HEAD_SIZE + sizeof(BlockOfActivations)];
    BlockOfActivations block;
    isa->quantize(&(Matrix){.columns = count, .block = count}, x, rounded);
    memcpy(out, rounded, count);
    memcpy(&block, rounded + count, sizeof block);
    return block.scale;
}

#define SPREAD_KEY(type, from) \
    for (int at = 0; at < size; at++) ((type *)segment.keys)[first_of_key + at * GROUP] = (from)[at]

void write_caches(const Isa *isa, const Caches *caches, int64_t slot, int head, int64_t position, const float *key,
                  const float *value) {
    Segment segment = segment_of(caches, slot, head, position);
    int size = caches->form.size, padded = (int)round_up(size, GROUP), place = position % SEGMENT;
    int first_of_key = place / GROUP * GROUP * size + place % GROUP;
    if (caches->form.storage == AS_FLOAT32) {
        SPREAD_KEY(float, key);
        memcpy((float *)segment.values + place * padded, value, padded * sizeof *value);
    } else if (caches->form.storage == AS_FLOAT16) {
        uint16_t halves[MAX_HEAD_SIZE];
        isa->narrow(key, padded, halves);
        SPREAD_KEY(uint16_t, halves);
        isa->narrow(value, padded, (uint16_t *)segment.values + place * padded);
    } else {
        int8_t bytes[MAX_HEAD_SIZE];
        segment.key_scales[place] = round_to_bytes(isa, key, padded, bytes);
        SPREAD_KEY(int8_t, bytes);
        segment.value_scales[place] = round_to_bytes(isa, value, padded, (int8_t *)segment.values + place * padded);
    }
}
