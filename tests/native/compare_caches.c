/* NEON's loops for float16 and int8 caches against the reference's. No graph reaches them, so qemu runs them here. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "isa/isa.h"

enum { DEPTH = 40, WIDTH = 3 * GROUP, COUNT = DEPTH * WIDTH };

typedef struct {
    uint16_t halves[COUNT];
    float out[2][MAX_QUERIES][WIDTH];
} Results;

static void run(const Isa *isa, const float *x, const int8_t *bytes, Results *results) {
    isa->narrow(x, COUNT, results->halves);
    for (int type = 0; type < 2; type++) {
        Accumulation job = {.b = type ? (const void *)bytes : results->halves, .storage = type ? AS_INT8 : AS_FLOAT16,
                            .out = results->out[type][0], .b_stride = WIDTH, .b_group_stride = GROUP,
                            .out_stride = WIDTH, .rows = MAX_QUERIES, .depth = DEPTH, .groups = WIDTH / GROUP};
        for (int row = 0; row < MAX_QUERIES; row++) job.a[row] = x + row;
        isa->accumulate(&job);
    }
}

int main(void) {
    static float x[COUNT];
    static int8_t bytes[COUNT];
    static Results found, expected;
    for (int at = 0; at < COUNT; at++) {
        x[at] = ldexpf((float)(rand() % 8191 - 4095), rand() % 40 - 36); /* with ties, and below the normal range */
        bytes[at] = (int8_t)rand();
    }
    run(&NEON, x, bytes, &found);
    run(&PLAIN, x, bytes, &expected);
    return memcmp(&found, &expected, sizeof found) || found.out[0][0][0] == 0;
}
