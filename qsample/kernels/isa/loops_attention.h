/* The two products of attention, and the softmax between them. */
#pragma once

/* `vectors` of the results, from the vector `first` on. */
INLINE void accumulate_some(const Accumulation *job, int first, const int rows, const int vectors) {
    Floats sums[MAX_ROWS][WIDE];
    const float *b[WIDE];
    UNROLLED(v, vectors) {
        b[v] = job->b + (first + v) / PARTS * job->b_group_stride + (first + v) % PARTS * LANES;
        UNROLLED(row, rows) {
            sums[row][v] = job->from_zero ? splat(0) : load(job->out + row * job->out_stride + (first + v) * LANES);
        }
    }
    for (int k = 0; k < job->depth; k++) {
        Floats terms[WIDE];
        UNROLLED(v, vectors) terms[v] = load(b[v] + k * job->b_stride);
        UNROLLED(row, rows) {
            Floats factor = splat(job->a[row * job->a_stride + k]);
            UNROLLED(v, vectors) sums[row][v] = fused(factor, terms[v], sums[row][v]);
        }
    }
    UNROLLED(row, rows) {
        UNROLLED(v, vectors) store(job->out + row * job->out_stride + (first + v) * LANES, sums[row][v]);
    }
}

INLINE void accumulate_rows(const Accumulation *job, const int rows) {
    int first = 0, vectors = job->groups * PARTS;
    for (; first + WIDE <= vectors; first += WIDE) accumulate_some(job, first, rows, WIDE);
    if (PARTS % WIDE == 0) return;
    for (; first + 2 <= vectors; first += 2) accumulate_some(job, first, rows, 2);
    if (first < vectors) accumulate_some(job, first, rows, 1);
}

static TARGET void accumulate(const Accumulation *job) {
    switch (job->rows) {
    case 1: accumulate_rows(job, 1); break;
    case 2: accumulate_rows(job, 2); break;
    case 3: accumulate_rows(job, 3); break;
    default: accumulate_rows(job, MAX_ROWS);
    }
}

static TARGET void soften(float *scores, int first, int end, float scale, float softcap, float *peak, float *sum) {
    int start = first / GROUP * GROUP, stop = (int)round_up(end, GROUP);
    for (int at = start; at < stop; at += LANES) {
        Floats score = load(scores + at) * scale;
        if (softcap != 0) score = (1.f - 2.f / (exponential(score * (2 / softcap)) + 1.f)) * softcap; /* tanh */
        store(scores + at, score);
    }
    for (int at = start; at < first; at++) scores[at] = -INFINITY;
    for (int at = end; at < stop; at++) scores[at] = -INFINITY;

    Floats largest = splat(-INFINITY), sums[PARTS] = {0};
    for (int at = start; at < stop; at += LANES) largest = larger(load(scores + at), largest);
    float highest = *peak = largest_lane(largest);
    for (int at = start; at < stop; at += GROUP) {
        UNROLLED(part, PARTS) {
            Floats weight = exponential(load(scores + at + part * LANES) - highest);
            store(scores + at + part * LANES, weight);
            sums[part] += weight;
        }
    }
    *sum = sum_of_group(sums);
}
