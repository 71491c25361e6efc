#include "choice.h"

const char *qsample_instruction_set(void); /* the kernels' */

static const cJSON *details_of(const Bundle *bundle) { return member(bundle->manifest, "graph_details"); }

static Listing listing_of(const cJSON *details) {
    const char *target = as_string(member(details, "target"), "");
    return (Listing){details->string ?: "", target, member(details, "signature"), false};
}

/* qsample 0.2 wrote no `graph_details`. Its graphs are `portable`, and perhaps `onnxruntime`, which is in float32. */
static Listing earliest_step(const Bundle *bundle, const Provider *provider) {
    const cJSON *graphs = member(bundle->manifest, "graphs"), *signature = member(bundle->manifest, "signature");
    bool is_bfloat16 = is_string(member(member(bundle->manifest, "options"), "dtype"), "bfloat16");
    if (provider->kind == ON_CPU && member(graphs, "onnxruntime")) {
        return (Listing){"onnxruntime", "onnxruntime", signature, true};
    }
    bool can_run = provider->kind == ON_CPU ? !is_bfloat16 : provider->kind == ON_CUDA || provider->kind == ON_TENSORRT;
    return can_run ? (Listing){"portable", "portable", signature, false} : (Listing){0};
}

/* With no `version`, any will do. `least` is set to the oldest version that would run any step graph. */
static Listing best_step(const Bundle *bundle, const Provider *provider, const char *version, const char **least) {
    if (!details_of(bundle)) return earliest_step(bundle, provider);
    Listing best = {0};
    int fewest = INT32_MAX;
    FOR_EACH(details, details_of(bundle)) {
        const cJSON *requires = member(details, "requires");
        const char *needed = as_string(member(requires, provider->runtime), NULL);
        if (!needed || !is_string(member(details, "purpose"), "step")) continue;
        if (!*least || is_at_least(*least, needed)) *least = needed;
        if ((version && !is_at_least(version, needed)) || cJSON_GetArraySize(requires) >= fewest) continue;
        best = listing_of(details);
        fewest = cJSON_GetArraySize(requires);
    }
    return best;
}

static bool has_step(const Bundle *bundle, const Provider *provider) {
    return best_step(bundle, provider, NULL, &(const char *){NULL}).name;
}

static const Provider *automatic_provider(const Bundle *bundle, qsample_error *error) {
    bool is_plain = !strcmp(qsample_instruction_set() ?: "", "plain"); /* slower than ONNX Runtime's own kernels */
    for (const Provider *provider = PROVIDERS; provider->backend; provider++) {
        if (has_step(bundle, provider) && !(provider->kind == ON_NATIVE && is_plain)) return provider;
    }
    refuse(error, QSAMPLE_UNSUPPORTED, "ONNX Runtime can run no graph of %.200s. Export it with --target onnxruntime.",
           string_of(&bundle->folder));
    return NULL;
}

const Provider *choose_provider(const Bundle *bundle, const char *backend, qsample_error *error) {
    if (!backend) return automatic_provider(bundle, error);
    for (const Provider *provider = PROVIDERS; provider->backend; provider++) {
        if (strcmp(backend, provider->backend)) continue;
        if (has_step(bundle, provider)) return provider;
        refuse(error, QSAMPLE_UNSUPPORTED, "the %s back end can run no graph of %.200s. Export it with --target %s.",
               backend, string_of(&bundle->folder), provider->target);
        return NULL;
    }
    refuse(error, QSAMPLE_BAD_ARGUMENT, "backend must be auto, native, onnxruntime, onnxruntime-cuda, "
           "onnxruntime-tensorrt, webgpu, qnn or qnn-simulator, got %.60s", backend);
    return NULL;
}

bool choose_step(const Bundle *bundle, const Host *host, Listing *step, qsample_error *error) {
    const char *least = NULL;
    *step = best_step(bundle, host->provider, host->version, &least);
    return step->name || refuse(error, QSAMPLE_UNSUPPORTED, "%.200s needs %s %.40s or later, and this is %s",
                                string_of(&bundle->folder), host->provider->runtime, least, host->version);
}

Listing companion_of(const Bundle *bundle, Listing step, const char *purpose) {
    FOR_EACH(details, details_of(bundle)) {
        bool is_of_target = is_string(member(details, "target"), step.target);
        if (is_of_target && is_string(member(details, "purpose"), purpose)) return listing_of(details);
    }
    return (Listing){0};
}
