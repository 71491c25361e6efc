/* Each query's weighted sum of the values, a segment at a time. */
#include <math.h>
#include <string.h>

#include "attention.h"

/* Up to MAX_QUERIES queries of one key head, in order of position. */
typedef struct {
    int count;
    const float *components[MAX_QUERIES];
    int first[MAX_QUERIES], end[MAX_QUERIES]; /* the places in the segment that each sees */
    Partial *partials[MAX_QUERIES];
} Queries;

/* Merge each of `more` into its own of `into`. A partial with no sum yet is empty. */
static void merge(const Attention *attention, Partial *const *into, Partial *const *more, int count) {
    float weights[GROUP] = {0};
    bool any_meet = false;
    for (int each = 0; each < count; each++) {
        if (into[each]->sum == 0 || more[each]->sum == 0) continue;
        float peak = MAX(into[each]->peak, more[each]->peak);
        weights[2 * each] = into[each]->peak - peak;
        weights[2 * each + 1] = more[each]->peak - peak;
        into[each]->peak = peak;
        any_meet = true;
    }
    if (any_meet) attention->isa->weigh(weights, GROUP, (Weighing){0, 1, -INFINITY}, weights);
    for (int each = 0; each < count; each++) {
        if (more[each]->sum == 0) continue;
        if (into[each]->sum == 0) {
            memcpy(into[each], more[each], partial_bytes(attention));
            continue;
        }
        float kept = weights[2 * each], taken = weights[2 * each + 1];
        attention->isa->blend(into[each]->values, kept, more[each]->values, taken, attention->padded_size);
        into[each]->sum = into[each]->sum * kept + more[each]->sum * taken;
    }
}

/* Where the part of `from` to `end` stops that lies in one page. */
static int end_of_piece(const Segment *segment, int from, int end) {
    return from < segment->split ? MIN(segment->split, end) : end;
}

/* `base` is the segment's keys or its values, of which each position takes `bytes`. */
static const char *at_place(const Segment *segment, const char *base, int place, int bytes) {
    return base + place * bytes + (place < segment->split ? segment->to_earlier : 0);
}

/* Add the values from `from` to `end`, by the weights of `count` queries, to their results. */
static void add_values(const Job *job, const Segment *segment, float (*weights)[SEGMENT], int count, int from, int end,
                       float *results, const char *next) {
    int padded = job->attention->padded_size;
    for (int stop; from < end; from = stop) {
        stop = end_of_piece(segment, from, end);
        Storage storage = job->caches.form.storage;
        Accumulation values = {
            .b = at_place(segment, segment->values, from, padded * bytes_of(storage)), .storage = storage,
            .b_stride = padded, .b_group_stride = GROUP, .out = results + GROUP, .out_stride = GROUP + padded,
            .rows = count, .depth = stop - from, .groups = padded / GROUP, .next = next,
        };
        for (int row = 0; row < count; row++) values.a[row] = &weights[row][from];
        job->attention->isa->accumulate(&values);
    }
}

/* `next` is the keys that will be needed after this segment, if they are to be fetched meanwhile, or else NULL. */
static void attend_segment(const Job *job, const Segment *segment, const Queries *queries, const char *next) {
    const Attention *attention = job->attention;
    const Isa *isa = attention->isa;
    const int *first = queries->first, *end = queries->end;
    Storage storage = job->caches.form.storage;
    int count = queries->count, size = attention->size, padded = attention->padded_size, highest = end[count - 1];
    if (first[0] >= highest) return;

    _Alignas(LINE) float scores[MAX_QUERIES][SEGMENT], results[MAX_QUERIES * (GROUP + MAX_HEAD_SIZE)];
    for (int from = first[0] / GROUP * GROUP, stop; from < highest; from = stop) {
        stop = end_of_piece(segment, from, highest);
        Accumulation keys = {
            .b = at_place(segment, segment->keys, from, size * bytes_of(storage)), .storage = storage,
            .b_stride = GROUP, .b_group_stride = size * GROUP, .out = &scores[0][from], .out_stride = SEGMENT,
            .rows = count, .depth = size, .groups = (int)divide_up(stop - from, GROUP), .from_zero = true,
            .next = next ? at_place(segment, segment->values, from, padded * bytes_of(storage)) : NULL,
        };
        memcpy(keys.a, queries->components, sizeof keys.a);
        isa->accumulate(&keys);
    }

    int stride = GROUP + padded, shared_first = first[count - 1], shared_end = MAX(end[0], shared_first);
    Partial *of_segment[MAX_QUERIES];
    memset(results, 0, count * stride * sizeof *results);
    for (int each = 0; each < count; each++) {
        Partial *result = of_segment[each] = (Partial *)(results + each * stride);
        float *seen = scores[each] + first[each];
        int length = end[each] - first[each];
        if (length <= 0) continue;
        if (segment->key_scales) isa->times(seen, segment->key_scales + first[each], length, seen);
        isa->soften(scores[each], first[each], end[each], attention->scale, attention->softcap, &result->peak,
                    &result->sum);
        if (segment->value_scales) isa->times(seen, segment->value_scales + first[each], length, seen);
    }

    /* No query may touch a value that it does not see, since a weight of 0 would not hide a NaN. So each takes alone
     * the positions before and after those that all of them see. */
    for (int each = 0; each < count; each++) {
        add_values(job, segment, scores + each, 1, first[each], MIN(shared_first, end[each]), results + each * stride,
                   NULL);
    }
    add_values(job, segment, scores, count, shared_first, shared_end, results, next);
    for (int each = 0; each < count; each++) {
        add_values(job, segment, scores + each, 1, shared_end, end[each], results + each * stride, NULL);
    }
    merge(attention, queries->partials, of_segment, count);
}

static int place_in(int64_t segment_start, int64_t position) {
    return (int)MIN(MAX(position - segment_start, 0), SEGMENT);
}

/* The keys that the item after this one begins with, where that is for the same head or the next. Only a hint. */
static const char *first_keys(const Job *job, int64_t row, int head) {
    if (row == job->out.rows) {
        row = 0;
        head = (head + 1) % job->attention->kv_heads;
    }
    Run run = run_of(&job->slots, row);
    if (row >= run.first_row + run.count) return job->caches.keys;
    return segment_of(&job->caches, run.slot, head, first_seen(job->attention, run.start + row - run.first_row)).keys;
}

/* The position after the last that a run's token sees. It sees no further than the run. */
static int64_t end_seen(const Job *job, const Run *run, int64_t token) {
    if (job->attention->sees) return job->attention->sees;
    float remaining = job->attention->remaining < 0 ? 0 : *row_of(&job->remaining, run->first_row + token);
    return run->start + token + (remaining > 1 ? (int64_t)MIN(remaining, (float)(run->count - token)) : 1);
}

/* An item is a key head, a row and a part. Only a tile's first row has work, which is that of the whole tile. */
void attend(const void *argument, int64_t item) {
    const Job *job = argument;
    const Attention *attention = job->attention;
    int64_t rows = job->out.rows, part = item % job->parts, first_row = item / job->parts % rows;
    Run run = run_of(&job->slots, first_row);
    int64_t first_token = first_row - run.first_row, tokens = MIN(job->tile, run.count - first_token);
    if (tokens <= 0 || first_token % job->tile) return;

    int head = (int)(item / job->parts / rows), group = attention->heads / attention->kv_heads;
    for (int64_t row = first_row; row < first_row + tokens; row++) {
        for (int member = 0; member < group; member++) partial_of(job, row, head * group + member, part)->sum = 0;
    }
    int64_t position = run.start + first_token, last_end = end_seen(job, &run, first_token + tokens - 1);
    int64_t start = (first_seen(attention, position) / SEGMENT + part) * SEGMENT;
    for (int64_t stop = job->parts > 1 ? MIN(start + 1, last_end) : last_end; start < stop; start += SEGMENT) {
        Segment segment = segment_of(&job->caches, run.slot, head, start);
        const char *next = NULL; /* a prompt's later tiles read the same keys, and find them in the caches */
        if (run.count == tokens) {
            next = start + SEGMENT < last_end ? segment_of(&job->caches, run.slot, head, start + SEGMENT).keys
                                              : first_keys(job, first_row + tokens, head);
        }
        Queries queries = {0};
        for (int64_t token = 0, end = 0; token < tokens; token++) {
            int64_t row = first_row + token;
            end = MAX(end, end_seen(job, &run, first_token + token)); /* the ends must be in order, whatever is given */
            for (int query_head = head * group; query_head < (head + 1) * group; query_head++) {
                int each = queries.count++;
                queries.components[each] = (float *)row_in(job->queries, row) + query_head * attention->size;
                queries.first[each] = place_in(start, first_seen(attention, position + token));
                queries.end[each] = place_in(start, end);
                queries.partials[each] = partial_of(job, row, query_head, part);
                if (queries.count < MAX_QUERIES) continue;
                attend_segment(job, &segment, &queries, next);
                queries.count = 0;
                next = NULL;
            }
        }
        if (queries.count) attend_segment(job, &segment, &queries, next);
    }
}

void finish_attending(const void *argument, int64_t row) {
    const Job *job = argument;
    const Attention *attention = job->attention;
    float *out = row_of(&job->out, row);
    Run run = run_of(&job->slots, row);
    if (row >= run.first_row + run.count) {
        memset(out, 0, job->out.width * sizeof *out);
        return;
    }
    for (int first = 0; job->parts > 1 && first < attention->heads; first += GROUP / 2) {
        Partial *wholes[GROUP / 2], *more[GROUP / 2];
        int count = MIN(GROUP / 2, attention->heads - first);
        for (int64_t part = 0; part < job->parts; part++) {
            for (int each = 0; each < count; each++) {
                (part ? more : wholes)[each] = partial_of(job, row, first + each, part);
            }
            if (part) merge(attention, wholes, more, count);
        }
    }
    for (int head = 0; head < attention->heads; head++, out += attention->size) {
        const Partial *whole = partial_of(job, row, head, 0);
        float factor = whole->sum == 0 ? NAN : 1 / whole->sum;
        if (attention->sinks && whole->sum != 0) {
            float peaks[] = {whole->peak, attention->sinks[head]}, weights[2];
            attention->isa->weigh(peaks, 2, (Weighing){MAX(peaks[0], peaks[1]), 1, -INFINITY}, weights);
            factor = weights[0] / (whole->sum * weights[0] + weights[1]);
        }
        for (int at = 0; at < attention->size; at++) out[at] = whole->values[at] * factor;
    }
}
