/* The back end that runs a bundle's graphs with ONNX Runtime: opening it, changing a slot's state, and closing it. */
#include "graphs.h"

#include <stdlib.h>

#include "kernels/system/system.h"

static bool rewind_slot(Backend *backend, int32_t slot, History history, qsample_error *error) {
    Graphs *graphs = (Graphs *)backend;
    OrtStatus *status = NULL;
    enter_provider(graphs->host.provider);
    FOR_PORTS(port, graphs->step.signature.state) {
        size_t size = row_bytes(port, graphs->largest), offset = slot * size;
        if (!is_history(port)) continue;
        if ((status = begin_replacing(&graphs->memory, &port->buffer, offset, size))) break;
        write_history(port->name, history, port->buffer.host + offset, port->axes[1]);
        if ((status = finish_replacing(&graphs->memory, &port->buffer, offset, size))) break;
    }
    leave_provider(graphs->host.provider);
    return succeeded(status, QSAMPLE_RUN_FAILED, "write a slot's state", error);
}

/* A new request overwrites the cache as it goes. But a NaN that is left in it would pass through an attention mask. */
static bool clear_slot(Backend *backend, int32_t slot, bool has_failed, qsample_error *error) {
    Graphs *graphs = (Graphs *)backend;
    if (!has_failed) return true;
    OrtStatus *status = NULL;
    enter_provider(graphs->host.provider);
    FOR_PORTS(port, graphs->step.signature.state) {
        size_t size = row_bytes(port, graphs->largest);
        if ((status = zero_bytes(&graphs->memory, &port->buffer, slot * size, size))) break;
    }
    leave_provider(graphs->host.provider);
    return succeeded(status, QSAMPLE_RUN_FAILED, "clear a slot's state", error);
}

static void close_graphs(Backend *backend) {
    Graphs *graphs = (Graphs *)backend;
    Graph *all[] = {&graphs->dense, &graphs->decode, &graphs->step};
    if (graphs->host.environment) {
        enter_provider(graphs->host.provider);
        for (int index = 0; index < 3; index++) close_signature(&all[index]->signature, &graphs->memory);
        api()->ReleaseAllocator(graphs->memory.device);
        api()->ReleaseMemoryInfo(graphs->memory.host);
        api()->ReleaseRunOptions(graphs->uncaptured);
        for (int index = 0; index < MAX_SHAPES; index++) api()->ReleaseRunOptions(graphs->recurring[index].options);
        for (int index = 0; index < 3; index++) {
            api()->ReleaseSession(all[index]->session);
            free(all[index]->names);
            free(all[index]->values);
        }
        api()->ReleaseEnv(graphs->host.environment);
        leave_provider(graphs->host.provider);
    }
    close_rows(&backend->rows);
    free(graphs->seats);
    free(graphs);
}

static bool read_limits(Graphs *graphs, Options options, qsample_error *error) {
    const Bundle *bundle = graphs->bundle;
    Backend *backend = &graphs->backend;
    if (options.kv_cache) {
        return refuse(error, QSAMPLE_BAD_ARGUMENT, "kv_cache needs the native back end, and a bundle that has a "
                      "program for it. A text model's default export has one.");
    }
    if (options.max_context > bundle->max_context) {
        return refuse(error, QSAMPLE_BAD_ARGUMENT, "max_context must be at most %d for this bundle's graphs, got %d. "
                      "Export it again with that --max-context.", bundle->max_context, options.max_context);
    }
    backend->max_rewind = backend->max_context = options.max_context ?: bundle->max_context;
    backend->max_chunk = bundle->max_chunk;
    backend->max_top_k = (int32_t)as_integer(member(member(bundle->manifest, "options"), "max_top_k"), 1, MAX_VOCAB, 0);
    return backend->max_top_k || damaged(bundle, error, "qsample.json: max_top_k must be between 1 and %d", MAX_VOCAB);
}

static bool read_signatures(Graphs *graphs, qsample_error *error) {
    if (!choose_step(graphs->bundle, &graphs->host, &graphs->step.listing, error)) return false;
    graphs->decode.listing = companion_of(graphs->bundle, graphs->step.listing, "decode");
    graphs->dense.listing = companion_of(graphs->bundle, graphs->step.listing, "dense");
    Graph *all[] = {&graphs->step, &graphs->decode, &graphs->dense};
    for (int index = 0; index < 3; index++) {
        Listing listing = all[index]->listing;
        if (!read_signature(&all[index]->signature, graphs->bundle, listing.signature, listing.is_widened, error)) {
            return false;
        }
    }
    return true;
}

static bool open_sessions(Graphs *graphs, Bundle *bundle, int threads, qsample_error *error) {
    const Provider *provider = graphs->host.provider;
    const char *target = graphs->step.listing.target;
    graphs->step.captures = provider->kind == ON_WEBGPU || (provider->kind == ON_CUDA && !strcmp(target, "cuda"));
    graphs->dense.is_dense = true;
    Graph *all[] = {&graphs->step, &graphs->decode, &graphs->dense};
    for (int index = 0; index < 3; index++) {
        Graph *graph = all[index];
        Host host = graphs->host;
        if (graph == &graphs->dense && is_qnn(provider)) host.provider = &PROVIDERS[ON_CPU]; /* an NPU has no loops */
        graph->is_aliased = !host.provider->name;
        if (graph->listing.name && !open_session(graph, bundle, &host, threads, graphs->largest, error)) return false;
    }
    return true;
}

static OrtStatus *open_memory(Graphs *graphs) {
    const Host *host = &graphs->host;
    Memory *memory = &graphs->memory;
    *memory = (Memory){.environment = host->environment, .has_handles = host->provider->kind == ON_WEBGPU};
    OrtStatus *status = api()->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory->host);
    if (status || !host->provider->name || is_qnn(host->provider)) return status;
    if (memory->has_handles) {
        const OrtMemoryInfo *where = api()->EpDevice_MemoryInfo(host->device, OrtDeviceMemoryType_DEFAULT);
        return api()->CreateAllocator(graphs->step.session, where, &memory->device);
    }
    OrtMemoryInfo *where = NULL;
    status = api()->CreateMemoryInfo("Cuda", OrtDeviceAllocator, 0, OrtMemTypeDefault, &where)
                 ?: api()->CreateAllocator(graphs->step.session, where, &memory->device);
    api()->ReleaseMemoryInfo(where);
    return status;
}

static bool open_all(Graphs *graphs, Bundle *bundle, Options options, qsample_error *error) {
    int threads = options.threads ?: default_threads();
    if (!open_environment(&graphs->host.environment, error) ||
        !find_provider(&graphs->host, options.provider_library, error) || !read_signatures(graphs, error) ||
        !plan_ports(graphs, options, error) || !open_sessions(graphs, bundle, threads, error)) {
        return false;
    }
    OrtStatus *status = open_memory(graphs) ?: api()->CreateRunOptions(&graphs->uncaptured)
                            ?: api()->AddRunConfigEntry(graphs->uncaptured, "gpu_graph_id", "-1");
    return succeeded(status, QSAMPLE_UNSUPPORTED, "reach the provider's memory", error) &&
           allocate_ports(graphs, error);
}

Backend *open_graph(Bundle *bundle, Options options, qsample_error *error) {
    const Provider *provider = choose_provider(bundle, options.backend, error);
    Graphs *graphs = provider ? new_zeros(1, sizeof *graphs, error) : NULL;
    if (!graphs) return NULL;
    graphs->backend = (Backend){.name = provider->backend, .step = step_graphs, .rewind = rewind_slot,
                                .clear = clear_slot, .close = close_graphs};
    graphs->bundle = bundle;
    graphs->host.provider = provider;
    enter_provider(provider);
    bool is_open = read_limits(graphs, options, error) && open_all(graphs, bundle, options, error);
    leave_provider(provider);
    if (is_open) return &graphs->backend;
    close_graphs(&graphs->backend);
    return NULL;
}
