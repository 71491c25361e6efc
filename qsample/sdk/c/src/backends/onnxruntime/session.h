/* One of a bundle's graphs, loaded on a provider. */
#pragma once

#include "choice.h"

typedef struct {
    Listing listing; /* its `name` is NULL if the bundle has no such graph */
    Signature signature;
    OrtSession *session;
    bool captures;   /* whether the provider can record a run of it, and replay that */
    bool is_dense;   /* such a graph seldom runs, so its threads must not spin */
    bool is_aliased; /* whether all of its state is updated in place */
    /* The arguments of a run: the inputs, the state, the outputs, and then the state's outputs. */
    const char **names;
    OrtValue **values;
} Graph;

/* Verify a graph's files, load it, and check that it has its signature's inputs and lies on the provider. */
bool open_session(Graph *graph, Bundle *bundle, const Host *host, int threads, Run largest, qsample_error *error);
