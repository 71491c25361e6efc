/* The back ends that ONNX Runtime's execution providers give, and how to put a session on each. */
#pragma once

#include "api.h"
#include "ports.h"

typedef enum { ON_NATIVE, ON_CPU, ON_CUDA, ON_TENSORRT, ON_WEBGPU, ON_QNN, ON_QNN_SIMULATOR } ProviderKind;

typedef struct {
    ProviderKind kind;
    const char *backend;
    const char *runtime; /* its key in a graph's `requires` */
    const char *target;  /* the target to export for it */
    const char *name;    /* ONNX Runtime's name for it, or NULL for the CPU's */
    int32_t run_cost;    /* about how many more tokens a run can take in the time that a second run would add */
} Provider;

/* By kind, which is the order in which "auto" looks for a graph of each. One with no `backend` follows the last. */
extern const Provider PROVIDERS[];

static inline bool is_qnn(const Provider *provider) {
    return provider->kind == ON_QNN || provider->kind == ON_QNN_SIMULATOR;
}

/* A provider that has been found in this process. */
typedef struct {
    const Provider *provider;
    OrtEnv *environment;
    const OrtEpDevice *device; /* of a provider that is a plugin */
    const char *version;       /* of what its `runtime` names, or NULL if that does not tell */
} Host;

/* `host` has its provider and its environment. `library` is the option `provider_library`. */
bool find_provider(Host *host, const char *library, qsample_error *error);
/* Put a session on the provider. `largest` is the largest run that its graph will get. */
bool add_provider(const Host *host, OrtSessionOptions *options, const Signature *signature, Run largest, bool captures,
                  qsample_error *error);

/* The sessions of a process share one WebGPU queue, which the provider does not guard. */
void enter_provider(const Provider *provider);
void leave_provider(const Provider *provider);
