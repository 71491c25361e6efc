#include "session.h"

#include <stdio.h>
#include <stdlib.h>

#include "graph_files.h"

static OrtStatus *configure(OrtSessionOptions *options, const Graph *graph, const Host *host, int threads) {
    const char *records = host->provider->name ? "1" : "0";
    return api()->SetIntraOpNumThreads(options, threads)
               ?: api()->SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_FATAL)
               ?: api()->AddSessionConfigEntry(options, "session.load_model_format", "ONNX") /* as it was verified */
               ?: api()->AddSessionConfigEntry(options, "session.force_spinning_stop", graph->is_dense ? "1" : "0")
               ?: api()->AddSessionConfigEntry(options, "session.record_ep_graph_assignment_info", records);
}

static bool load(Graph *graph, const Host *host, const ORTCHAR_T *path, const char *action, int threads, Run largest,
                 qsample_error *error) {
    OrtSessionOptions *options = NULL;
    OrtStatus *status = api()->CreateSessionOptions(&options) ?: configure(options, graph, host, threads);
    bool is_ready = succeeded(status, QSAMPLE_UNSUPPORTED, action, error) &&
                    add_provider(host, options, &graph->signature, largest, graph->captures, error);
    status = is_ready ? api()->CreateSession(host->environment, path, options, &graph->session) : NULL;
    api()->ReleaseSessionOptions(options);

    /* The CUDA provider cannot capture a graph that has an operator on the CPU. */
    if (status && graph->captures && host->provider->kind == ON_CUDA &&
        strstr(api()->GetErrorMessage(status), "graph capture")) {
        api()->ReleaseStatus(status);
        graph->captures = false;
        return load(graph, host, path, action, threads, largest, error);
    }
    return is_ready && succeeded(status, QSAMPLE_UNSUPPORTED, action, error);
}

/* A provider that cannot run a graph's nodes leaves them to the CPU, and says nothing. */
static bool check_placement(const Graph *graph, const Provider *provider, const char *file, qsample_error *error) {
    const OrtEpAssignedSubgraph *const *parts;
    size_t part_count = 0, on_provider = 0, elsewhere = 0;
    OrtStatus *status = api()->Session_GetEpGraphAssignmentInfo(graph->session, &parts, &part_count);
    for (size_t index = 0; !status && index < part_count; index++) {
        const OrtEpAssignedNode *const *nodes;
        const char *name;
        size_t count;
        status = api()->EpAssignedSubgraph_GetEpName(parts[index], &name)
                     ?: api()->EpAssignedSubgraph_GetNodes(parts[index], &nodes, &count);
        if (!status) *(strcmp(name, provider->name) ? &elsewhere : &on_provider) += count;
    }
    if (!succeeded(status, QSAMPLE_UNSUPPORTED, "say where it runs the graph", error)) return false;
    return on_provider > elsewhere ||
           refuse(error, QSAMPLE_UNSUPPORTED, "%s would run only %llu of the %llu nodes of %.80s", provider->name,
                  (unsigned long long)on_provider, (unsigned long long)(on_provider + elsewhere), file);
}

static OrtStatus *compare_input(const Graph *graph, size_t index, const Port *port, bool *is_alike) {
    OrtTypeInfo *info = NULL;
    const OrtTensorTypeAndShapeInfo *tensor = NULL;
    ONNXTensorElementDataType type = 0;
    size_t rank = 0;
    int64_t shape[MAX_AXES];
    OrtStatus *status = api()->SessionGetInputTypeInfo(graph->session, index, &info)
                            ?: api()->CastTypeInfoToTensorInfo(info, &tensor);
    if (!status && tensor) {
        status = api()->GetTensorElementType(tensor, &type) ?: api()->GetDimensionsCount(tensor, &rank)
                                                            ?: api()->GetDimensions(tensor, shape, MAX_AXES);
    }
    api()->ReleaseTypeInfo(info);
    *is_alike = !status && type == port->type && rank == (size_t)port->rank;
    for (int axis = 0; *is_alike && axis < port->rank; axis++) {
        *is_alike = shape[axis] < 0 ? port->axes[axis] < 0 : port->axes[axis] == shape[axis];
    }
    return status;
}

/* Memory is allocated by the signature. ONNX Runtime itself checks the outputs, in each run. */
static bool check_inputs(const Graph *graph, const Bundle *bundle, const char *file, qsample_error *error) {
    const Signature *signature = &graph->signature;
    OrtAllocator *allocator;
    size_t count = 0;
    OrtStatus *status =
        api()->GetAllocatorWithDefaultOptions(&allocator) ?: api()->SessionGetInputCount(graph->session, &count);
    bool is_alike = true;
    for (size_t index = 0; !status && is_alike && index < count; index++) {
        char *name;
        if ((status = api()->SessionGetInputName(graph->session, index, allocator, &name))) break;
        const Port *port = port_named(signature->inputs, name) ?: port_named(signature->state, name);
        if (port) status = compare_input(graph, index, port, &is_alike);
        if (!status && !(is_alike = is_alike && port)) {
            damaged(bundle, error, "qsample.json does not give %.60s the type and shape that it has in %.80s", name,
                    file);
        }
        allocator->Free(allocator, name);
    }
    if (!succeeded(status, QSAMPLE_UNSUPPORTED, "describe the graph", error) || !is_alike) return false;
    return count == (size_t)(signature->inputs.count + signature->state.count) ||
           damaged(bundle, error, "qsample.json lists an input that %.80s does not have", file);
}

bool open_session(Graph *graph, Bundle *bundle, const Host *host, int threads, Run largest, qsample_error *error) {
    const char *file = verify_graph(bundle, graph->listing.name, error);
    ORTCHAR_T *path = file ? runtime_path(file_path(bundle, file, error), error) : NULL;
    if (!path) return false;
    char action[96];
    snprintf(action, sizeof action, "load %.80s", file);
    bool is_loaded = load(graph, host, path, action, threads, largest, error);
    free(path);
    /* A dense graph's loops run on the CPU, whatever the provider. */
    bool must_be_placed = host->provider->name && !graph->is_dense;
    return is_loaded && check_inputs(graph, bundle, file, error) &&
           (!must_be_placed || check_placement(graph, host->provider, file, error));
}
