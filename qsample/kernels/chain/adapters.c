#include "adapters.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "matrix.h"

bool assign_adapters(Node *node, int by_slot, int count, bool of_picks, Assignment *assignment) {
    const FlatStep *step = node->flat;
    Tensor given;
    if (!step) return fail(node, "adapters need a flat step");
    if (!get_input(node, by_slot, "adapter", &given) || !HAS_FORM(node, &given, "adapter", INT32, step->slots, 1)) {
        return false;
    }
    int64_t rows = assignment->rows = of_picks ? step->picked[1] : step->tokens[1];
    int32_t *adapters = assignment->adapters = allocate(node, rows, sizeof(int32_t));
    assignment->order = allocate(node, rows, sizeof(int32_t));
    assignment->pieces = allocate(node, rows / MAX_SHRUNK + count, sizeof(Piece));
    if (has_failed(node)) return false;

    int32_t next[MAX_ADAPTERS] = {0}, first = 0;
    for (const Run *run = step->runs; run < step->runs + step->run_count; run++) {
        int32_t adapter = ((const int32_t *)given.data)[run->slot], own = of_picks ? run->picks : run->count;
        if (adapter < -1 || adapter >= count) return fail(node, "adapter is out of range");
        for (int32_t at = 0; at < own; at++) adapters[(of_picks ? run->first_pick : run->first_row) + at] = adapter;
        if (adapter >= 0) next[adapter] += own;
    }
    for (int adapter = 0; adapter < count; adapter++) {
        int32_t own = next[adapter];
        for (int32_t at = 0; at < own; at += MAX_SHRUNK) {
            assignment->pieces[assignment->piece_count++] = (Piece){adapter, first + at, MIN(MAX_SHRUNK, own - at)};
        }
        next[adapter] = first;
        first += own;
    }
    for (int32_t row = 0; row < rows; row++) {
        if (adapters[row] >= 0) assignment->order[next[adapters[row]]++] = row;
    }
    return true;
}

void free_assignment(Assignment *assignment) {
    free(assignment->adapters);
    free(assignment->order);
    free(assignment->pieces);
}

enum { A, B, SCALES, BANDS, TENSORS };

static int input_of(Node *node, int tensor, int adapter) {
    static const char *const STEMS[] = {"lora_a", "lora_b", "lora_scales", "lora_bands"};
    char name[24];
    snprintf(name, sizeof name, "%s.%d", STEMS[tensor], adapter);
    return (int)int_attribute(node, name, 0, node->inputs - 1, -1);
}

static bool read_lora(Node *node, int adapter, int64_t columns, int64_t panels, Tensor *tensors) {
    for (int each = 0; each < TENSORS; each++) {
        if (!get_constant(node, input_of(node, each, adapter), "a tensor of an adapter", &tensors[each])) return false;
    }
    int type = float_type(&tensors[A]);
    int64_t rank = tensors[A].shape[0];
    if (!HAS_FORM(node, &tensors[A], "lora_a", type, ANY, round_up(columns, GROUP)) ||
        !HAS_FORM(node, &tensors[B], "lora_b", type, ANY, GROUP) ||
        !HAS_FORM(node, &tensors[SCALES], "lora_scales", FLOAT32, rank) ||
        !HAS_FORM(node, &tensors[BANDS], "lora_bands", INT32, panels * (PANEL / GROUP), 3)) {
        return false;
    }
    if (rank > MAX_LORA_RANK) return fail(node, "lora_a may have %d rows", MAX_LORA_RANK);
    const Band *bands = tensors[BANDS].data;
    for (const Band *band = bands; band < bands + tensors[BANDS].shape[0]; band++) {
        if (band->first < 0 || band->count < 0 || band->at < 0 || band->count > rank - band->first ||
            band->count > tensors[B].shape[0] - band->at) {
            return fail(node, "lora_bands is out of range");
        }
    }
    return true;
}

static int64_t bytes_in(const Tensor *tensor) {
    return tensor->count * (tensor->type == FLOAT16 || tensor->type == BFLOAT16 ? 2 : 4);
}

static const void *copied(const Tensor *tensor, char **next) {
    const void *copy = memcpy(*next, tensor->data, bytes_in(tensor));
    *next += round_up(bytes_in(tensor), LINE);
    return copy;
}

bool read_updates(Node *node, int count, int64_t columns, int64_t panels, Updates *updates) {
    Tensor(*tensors)[TENSORS] = count ? allocate(node, count, sizeof *tensors) : NULL;
    int64_t bytes = 0;
    for (int adapter = 0; tensors && adapter < count; adapter++) {
        if (input_of(node, A, adapter) < 0 || !read_lora(node, adapter, columns, panels, tensors[adapter])) continue;
        for (int each = 0; each < TENSORS; each++) bytes += round_up(bytes_in(&tensors[adapter][each]), LINE);
    }
    if (bytes && !has_failed(node) && (updates->loras = allocate(node, count, sizeof(Lora)))) {
        char *next = take_from_slab(bytes + LINE, &updates->slab);
        updates->count = next || fail(node, "out of memory") ? count : 0;
        if (next) next += -(uintptr_t)next % LINE;
        for (int adapter = 0; adapter < updates->count; adapter++) {
            const Tensor *own = tensors[adapter];
            Lora *lora = &updates->loras[adapter];
            if (!own[A].data) continue;
            *lora = (Lora){.rank = (int)own[A].shape[0], .storage = storage_of(&own[A])};
            lora->scales = copied(&own[SCALES], &next);
            lora->a = copied(&own[A], &next);
            lora->bands = copied(&own[BANDS], &next);
            lora->b = copied(&own[B], &next);
        }
    }
    free(tensors);
    return !has_failed(node);
}

void release_updates(Updates *updates) {
    if (updates->slab) leave_slab(updates->slab);
    free(updates->loras);
}

int rank_in_use(const Updates *updates, const Assignment *assignment) {
    int rank = 0;
    for (int64_t at = 0; at < assignment->piece_count; at++) {
        rank = MAX(rank, updates->loras[assignment->pieces[at].adapter].rank);
    }
    return rank;
}
