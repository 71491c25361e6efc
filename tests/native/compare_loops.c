/* NEON's loops for smaller caches and for adapters against the reference's. No graph reaches them, so qemu does. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "isa/isa.h"

enum { DEPTH = 40, WIDTH = 3 * GROUP, COUNT = DEPTH * WIDTH, RANK = 6, ROWS = 5 };

typedef struct {
    uint16_t halves[COUNT];
    float out[2][MAX_QUERIES][WIDTH];
    float shrunk[3][ROWS][RANK], expanded[3][ROWS][PANEL];
} Results;

/* The float16 values also serve as bfloat16, in which none of them is NaN. */
static void adapt(const Isa *isa, const float *x, Results *results) {
    static const Band BANDS[] = {{0, 4, 0}, {1, 5, 4}};
    for (int type = 0; type < 3; type++) {
        const char *weights = type ? (const char *)results->halves : (const char *)x;
        Lora lora = {weights, weights, x, BANDS, RANK, AS_FLOAT32 + type};
        Shrinking job = {.lora = &lora, .columns = WIDTH - 3, .rows = ROWS, .end = RANK};
        for (int row = 0; row < ROWS; row++) job.x[row] = x + row, job.out[row] = results->shrunk[type][row];
        isa->shrink(&job);
        isa->expand(&lora, 0, results->shrunk[type][0], RANK, ROWS, results->expanded[type]);
    }
}

static void run(const Isa *isa, const float *x, const int8_t *bytes, Results *results) {
    isa->narrow(x, COUNT, results->halves);
    for (int type = 0; type < 2; type++) {
        Accumulation job = {.b = type ? (const void *)bytes : results->halves, .storage = type ? AS_INT8 : AS_FLOAT16,
                            .out = results->out[type][0], .b_stride = WIDTH, .b_group_stride = GROUP,
                            .out_stride = WIDTH, .rows = MAX_QUERIES, .depth = DEPTH, .groups = WIDTH / GROUP};
        for (int row = 0; row < MAX_QUERIES; row++) job.a[row] = x + row;
        isa->accumulate(&job);
    }
    adapt(isa, x, results);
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
    return memcmp(&found, &expected, sizeof found) || found.out[0][0][0] == 0 || !isnormal(found.expanded[0][0][0]);
}
