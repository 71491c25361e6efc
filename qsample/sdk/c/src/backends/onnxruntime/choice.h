/* The choice of a provider, and of the graphs of a bundle that it will run. */
#pragma once

#include "providers.h"

/* A graph in the manifest. */
typedef struct {
    const char *name, *target;
    const cJSON *signature;
    bool is_widened; /* whether the graph has float32 where the signature has 16 bits */
} Listing;

/* With no `backend`, this is the first provider that the bundle has a graph for. */
const Provider *choose_provider(const Bundle *bundle, const char *backend, qsample_error *error);
/* The most specialised step graph that the host can run: the one that the fewest other runtimes can. */
bool choose_step(const Bundle *bundle, const Host *host, Listing *step, qsample_error *error);
/* The graph of the step's target that has this purpose. Its `name` is NULL if there is none. */
Listing companion_of(const Bundle *bundle, Listing step, const char *purpose);
