/* Run a list of phases on ONNX Runtime's threads, which are woken once for all of them.
 *
 * A phase is items that do not depend on each other. No result depends on which thread took which item. */
#pragma once

#include <stdatomic.h>

#include "node.h"

typedef struct {
    void (*work)(const void *job, int64_t item);
    const void *job;
    int64_t items;
    /* Item i needs only item i of an earlier phase that is also by row, so no thread need wait between the two. */
    bool by_row;
} Phase;

/* ONNX Runtime does not say how many threads it has, so a team remembers how many came the last time. */
typedef struct {
    int cores;
    atomic_int came;
} Team;

void team_init(Team *team);
bool team_run(Team *team, Node *node, const Phase *phases, int count);
