/* Run a list of phases on the host's threads, which are woken once for all of them.
 *
 * A phase is items that do not depend on each other. No result depends on which thread took which item. */
#pragma once

#include <stdatomic.h>

#include "node.h"
#include "system/system.h"

typedef struct {
    void (*work)(const void *job, int64_t item);
    const void *job;
    int64_t items;
    /* Item i needs only item i of an earlier phase that is also by row, so no thread need wait between the two. */
    bool by_row;
    /* If not NULL, the weights that the items read in turn, each once. A waiting thread fetches them. */
    const char *weights;
    int64_t item_bytes;
} Phase;

/* ONNX Runtime does not say how many threads it has, so a team remembers how many came the last time. */
typedef struct {
    int cores;
    atomic_int came;
} Team;

void team_init(Team *team);
bool team_run(Team *team, Node *node, const Phase *phases, int count);

/* Tell the core that this thread is only waiting. */
static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* One more turn of a loop that has waited `spins` turns for another thread, which may need this one's core. */
static inline void keep_waiting(int64_t spins) {
    if (spins < 4096) relax();
    else yield_core();
}
