/* The two products of attention, and the softmax between them. */
#pragma once

INLINE Floats load_stored(const char *from, const Storage storage) {
    return storage == AS_FLOAT32   ? load((const float *)from)
           : storage == AS_FLOAT16 ? load_float16(from)
                                   : load_bytes(from);
}

/* `vectors` of the results, from the vector `first` on. */
INLINE void accumulate_some(const Accumulation *job, int first, const Storage storage, const int rows,
                            const int vectors) {
    const int size = storage == AS_FLOAT32 ? 4 : storage == AS_FLOAT16 ? 2 : 1, read = vectors * LANES * size;
    const int64_t stride = job->b_stride * size, depth = job->depth;
    const char *next = job->next ? job->next + first * LANES * size * depth : (const char *)job->a[0];
    const int ahead = job->next ? read : 0;
    Floats sums[MAX_QUERIES][WIDE];
    const char *b[WIDE];
    const float *a[MAX_QUERIES];
    UNROLLED(row, rows) a[row] = job->a[row];
    UNROLLED(v, vectors) {
        b[v] = (const char *)job->b + ((first + v) / PARTS * job->b_group_stride + (first + v) % PARTS * LANES) * size;
        UNROLLED(row, rows) {
            sums[row][v] = job->from_zero ? splat(0) : load(job->out + row * job->out_stride + (first + v) * LANES);
        }
    }
    for (int64_t k = 0; k < depth; k++, next += ahead) {
        Floats terms[WIDE];
        UNROLLED(line, (read + LINE - 1) / LINE) __builtin_prefetch(next + line * LINE, 0, 0);
        UNROLLED(v, vectors) terms[v] = load_stored(b[v] + k * stride, storage);
        UNROLLED(row, rows) {
            Floats factor = splat(a[row][k]);
            UNROLLED(v, vectors) sums[row][v] = fused(factor, terms[v], sums[row][v]);
        }
    }
    UNROLLED(row, rows) {
        UNROLLED(v, vectors) store(job->out + row * job->out_stride + (first + v) * LANES, sums[row][v]);
    }
}

INLINE void accumulate_rows(const Accumulation *job, const Storage storage, const int rows) {
    int first = 0, vectors = job->groups * PARTS;
    for (; first + WIDE <= vectors; first += WIDE) accumulate_some(job, first, storage, rows, WIDE);
    if (PARTS % WIDE == 0) return;
    for (; first + 2 <= vectors; first += 2) accumulate_some(job, first, storage, rows, 2);
    if (first < vectors) accumulate_some(job, first, storage, rows, 1);
}

INLINE void accumulate_from(const Accumulation *job, const Storage storage) {
    switch (job->rows) {
    case 1: accumulate_rows(job, storage, 1); break;
    case 2: accumulate_rows(job, storage, 2); break;
    case 3: accumulate_rows(job, storage, 3); break;
    case 4: accumulate_rows(job, storage, 4); break;
    case 5: accumulate_rows(job, storage, 5); break;
    default: accumulate_rows(job, storage, MAX_QUERIES);
    }
}

static TARGET void accumulate(const Accumulation *job) {
    if (job->storage == AS_FLOAT32) accumulate_from(job, AS_FLOAT32);
    else if (job->storage == AS_FLOAT16) accumulate_from(job, AS_FLOAT16);
    else accumulate_from(job, AS_INT8);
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
