// What a kernel on the emulator can ask of the block that it runs in.
#pragma once

#include <stddef.h>

struct Index { unsigned x, y; };
struct Posted { unsigned words[6]; };

extern Index threadIdx, blockIdx, blockDim, gridDim;

void meet_block();
// Wait for the lanes of `mask`, and return what each lane of the warp brought.
const Posted *meet_lanes(unsigned mask, const Posted &own);
void wait_for_inputs();
void prefetch(const void *global);
// The block's memory for one declaration, which `place` stands for. It starts as NaN.
void *shared_memory(void **place, size_t bytes);
// mma.m16n8k32 on signed bytes. `a` and `b` are the instruction's registers, in their order.
void tensor_core(int (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]);
[[noreturn]] void fault(const char *what);
