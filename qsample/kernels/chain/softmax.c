/* Each query's weighted sum of the values, a segment at a time. */
#include <math.h>
#include <string.h>

#include "attention.h"

/* A partial with no sum yet is empty. */
static void merge(const Attention *attention, Partial *into, const Partial *more) {
    if (more->sum == 0) return;
    if (into->sum == 0) {
        memcpy(into, more, partial_bytes(attention));
        return;
    }
    float peaks[] = {into->peak, more->peak}, weights[2];
    into->peak = MAX(into->peak, more->peak);
    attention->isa->weigh(peaks, 2, (Weighing){into->peak, 1, -INFINITY}, weights);
    attention->isa->blend(into->values, weights[0], more->values, weights[1], attention->padded_size);
    into->sum = into->sum * weights[0] + more->sum * weights[1];
}

/* Up to MAX_ROWS queries of one key head, in order of position. */
typedef struct {
    int count;
    const float *components;            /* [count, size] */
    int64_t first[MAX_ROWS], end[MAX_ROWS]; /* the positions that each sees */
    Partial *partials[MAX_ROWS];
} Queries;

static void attend_segment(const Job *job, int64_t slot, int head, const Queries *queries, int64_t start) {
    const Attention *attention = job->attention;
    const Isa *isa = attention->isa;
    int count = queries->count, size = attention->size, padded = attention->padded_size, first[MAX_ROWS], end[MAX_ROWS];
    for (int each = 0; each < count; each++) {
        first[each] = (int)MIN(MAX(queries->first[each] - start, 0), SEGMENT);
        end[each] = (int)MIN(MAX(queries->end[each] - start, 0), SEGMENT);
    }
    int lowest = first[0] / GROUP * GROUP, highest = end[count - 1];
    if (first[0] >= highest) return;

    _Alignas(LINE) float scores[MAX_ROWS][SEGMENT], results[MAX_ROWS * (GROUP + MAX_HEAD_SIZE)];
    isa->accumulate(&(Accumulation){
        .a = queries->components, .a_stride = size,
        .b = keys_of(job, slot, head, start + lowest), .b_stride = GROUP, .b_group_stride = size * GROUP,
        .out = &scores[0][lowest], .out_stride = SEGMENT,
        .rows = count, .depth = size, .groups = (int)divide_up(highest - lowest, GROUP), .from_zero = true,
    });

    /* No query may touch a value that it does not see, since a weight of 0 would not hide a NaN. So each takes alone
     * the positions before and after those that all of them see. */
    int stride = GROUP + padded, shared_first = first[count - 1], shared_end = MAX(end[0], shared_first);
    memset(results, 0, count * stride * sizeof *results);
    Accumulation values = {.a_stride = SEGMENT, .b_stride = padded, .b_group_stride = GROUP, .out_stride = stride,
                           .groups = padded / GROUP};
#define ADD_VALUES(query, queries, from, to)                      \
    if ((from) < (to)) {                                          \
        values.a = &scores[query][from];                          \
        values.b = values_of(job, slot, head, start + (from));    \
        values.out = results + (query) * stride + GROUP;          \
        values.rows = queries;                                    \
        values.depth = (to) - (from);                             \
        isa->accumulate(&values);                                 \
    }
    for (int each = 0; each < count; each++) {
        Partial *result = (Partial *)(results + each * stride);
        if (first[each] >= end[each]) continue;
        isa->soften(scores[each], first[each], end[each], attention->scale, attention->softcap, &result->peak,
                    &result->sum);
        ADD_VALUES(each, 1, first[each], MIN(shared_first, end[each]))
    }
    ADD_VALUES(0, count, shared_first, shared_end)
    for (int each = 0; each < count; each++) {
        ADD_VALUES(each, 1, shared_end, end[each])
        merge(attention, queries->partials[each], (Partial *)(results + each * stride));
    }
}

void attend(const void *argument, int64_t item) {
    const Job *job = argument;
    const Attention *attention = job->attention;
    int64_t part = item % job->parts, tile = item / job->parts % job->tiles, pair = item / job->parts / job->tiles;
    int64_t slot = pair / attention->kv_heads;
    int head = pair % attention->kv_heads, group = attention->heads / attention->kv_heads, size = attention->size;
    int64_t tokens = attention->sees ? job->slots.width : job->slots.counts[slot];
    int64_t position = attention->sees ? 0 : job->slots.starts[slot];
    int count = (int)MIN(TILE, tokens * group - tile * TILE);
    if (count <= 0) return;

    _Alignas(LINE) float components[TILE * MAX_HEAD_SIZE];
    Queries sets[TILE / MAX_ROWS];
    for (int each = 0; each < count; each++) {
        int64_t token = (tile * TILE + each) / group, row = slot * job->slots.width + token;
        int query_head = head * group + (int)((tile * TILE + each) % group), place = each % MAX_ROWS;
        memcpy(components + each * size, (float *)row_in(job->queries, row) + query_head * size, size * sizeof(float));
        Queries *set = &sets[each / MAX_ROWS];
        set->count = place + 1;
        set->components = components + (each - place) * size;
        set->end[place] = attention->sees ? attention->sees : position + token + 1;
        set->first[place] = first_seen(attention, set->end[place] - 1);
        set->partials[place] = partial_of(job, row, query_head, part);
        set->partials[place]->sum = 0;
    }
    const Queries *last = &sets[(count - 1) / MAX_ROWS];
    int64_t earliest = job->parts > 1 ? first_seen(attention, position) : sets[0].first[0];
    int64_t start = (earliest / SEGMENT + part) * SEGMENT;
    for (int64_t end = job->parts > 1 ? start + 1 : last->end[last->count - 1]; start < end; start += SEGMENT) {
        for (const Queries *set = sets; set <= last; set++) attend_segment(job, slot, head, set, start);
    }
}

void finish_attending(const void *argument, int64_t row) {
    const Job *job = argument;
    const Attention *attention = job->attention;
    float *out = row_of(&job->out, row);
    if (!is_asking(job, row)) {
        memset(out, 0, job->out.width * sizeof *out);
        return;
    }
    for (int head = 0; head < attention->heads; head++, out += attention->size) {
        Partial *whole = partial_of(job, row, head, 0);
        for (int64_t part = 1; part < job->parts; part++) merge(attention, whole, partial_of(job, row, head, part));
        float factor = whole->sum == 0 ? NAN : 1 / whole->sum;
        if (attention->sinks && whole->sum != 0) {
            float peaks[] = {whole->peak, attention->sinks[head]}, weights[2];
            attention->isa->weigh(peaks, 2, (Weighing){MAX(peaks[0], peaks[1]), 1, -INFINITY}, weights);
            factor = weights[0] / (whole->sum * weights[0] + weights[1]);
        }
        for (int at = 0; at < attention->size; at++) out[at] = whole->values[at] * factor;
    }
}
