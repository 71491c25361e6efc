#include <stdlib.h>
#include <string.h>

#include "../system/system.h"
#include "isa.h"

static int supported(const Isa **best_first) {
    int count = 0;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) { /* every such CPU has F16C */
        bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
        if (has_avx512 && __builtin_cpu_supports("avx512vnni")) best_first[count++] = &AVX512;
        if (has_avx512) best_first[count++] = &AVX512BW;
        best_first[count++] = &AVX2;
    }
#elif defined(__aarch64__)
    if (has_dot_products()) best_first[count++] = &NEON;
#endif
    best_first[count++] = &PLAIN;
    return count;
}

const Isa *choose_isa(Node *node) {
    const Isa *choices[4];
    const char *asked = getenv("QSAMPLE_ISA");
    for (int index = 0, count = supported(choices); index < count; index++) {
        if (!asked || !*asked || !strcmp(asked, choices[index]->name)) return choices[index];
    }
    fail(node, "QSAMPLE_ISA names an instruction set that this CPU lacks");
    return NULL;
}

/* What a model that is opened now will run with, or NULL if QSAMPLE_ISA names one that this CPU lacks. */
EXPORTED const char *qsample_instruction_set(void) {
    Node node = {.step = -1};
    const Isa *isa = choose_isa(&node);
    return isa ? isa->name : NULL;
}
