#include "providers.h"

#include <stdio.h>
#include <stdlib.h>

#include "kernels/system/system.h"

#ifdef _WIN32
#define LIBRARY(name) name ".dll"
#else
#define LIBRARY(name) "lib" name ".so"
#endif
#define SNAPDRAGON_X_ELITE "60"

OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base); /* the kernels' operators */

const Provider PROVIDERS[] = {
    {ON_NATIVE, "native", "native", "onnxruntime", NULL, 4},
    {ON_CPU, "onnxruntime", "onnxruntime", "onnxruntime", NULL, 4},
    {ON_CUDA, "onnxruntime-cuda", "onnxruntime-cuda", "cuda", "CUDAExecutionProvider", 128},
    {ON_TENSORRT, "onnxruntime-tensorrt", "onnxruntime-tensorrt", "portable", "TensorrtExecutionProvider", 128},
    {ON_WEBGPU, "webgpu", "webgpu", "webgpu", "WebGpuExecutionProvider", 32},
    {ON_QNN, "qnn", "qnn", "npu", "QNNExecutionProvider", 0},
    {ON_QNN_SIMULATOR, "qnn-simulator", "qnn", "npu", "QNNExecutionProvider", 0},
    {0},
};

static Lock webgpu_lock = UNLOCKED;

void enter_provider(const Provider *provider) {
    if (provider->kind == ON_WEBGPU) take_lock(&webgpu_lock);
}

void leave_provider(const Provider *provider) {
    if (provider->kind == ON_WEBGPU) leave_lock(&webgpu_lock);
}

/* A library stays registered while the environment has any user, so another model may have registered it. */
static bool register_library(const Host *host, const char *library, qsample_error *error) {
    ORTCHAR_T *path = library_path(library, error);
    if (!path) return false;
    OrtStatus *status = api()->RegisterExecutionProviderLibrary(host->environment, host->provider->name, path);
    free(path);
    if (status && strstr(api()->GetErrorMessage(status), "already registered")) {
        api()->ReleaseStatus(status);
        return true;
    }
    return succeeded(status, QSAMPLE_UNSUPPORTED, "load the provider's library", error);
}

static const char *device_detail(const Host *host, const char *key) {
    return api()->GetKeyValue(api()->EpDevice_EpMetadata(host->device), key);
}

static bool find_device(Host *host, const char *library, qsample_error *error) {
    const Provider *provider = host->provider;
    const OrtEpDevice *const *devices;
    size_t count;
    if (library && !register_library(host, library, error)) return false;
    if (!succeeded(api()->GetEpDevices(host->environment, &devices, &count), QSAMPLE_UNSUPPORTED, "list its devices",
                   error)) {
        return false;
    }
    OrtHardwareDeviceType wanted = provider->kind == ON_QNN ? OrtHardwareDeviceType_NPU : OrtHardwareDeviceType_CPU;
    for (size_t index = 0; index < count && !host->device; index++) {
        if (strcmp(api()->EpDevice_EpName(devices[index]), provider->name)) continue;
        OrtHardwareDeviceType type = api()->HardwareDevice_Type(api()->EpDevice_Device(devices[index]));
        if (!is_qnn(provider) || type == wanted) host->device = devices[index];
    }
    if (host->device) return true;
    if (!library) {
        return refuse(error, QSAMPLE_UNSUPPORTED, "the %s back end needs provider_library, the file of ONNX "
                      "Runtime's %s", provider->backend, provider->name);
    }
    return refuse(error, QSAMPLE_UNSUPPORTED, "provider_library offers no device for the %s back end. %s",
                  provider->backend,
                  provider->kind == ON_WEBGPU ? "On Linux, WebGPU needs libvulkan.so.1 and the GPU's Vulkan driver."
                  : provider->kind == ON_QNN  ? "With no Qualcomm NPU, qnn-simulator runs the graph, very slowly."
                                              : "It has no simulator for this machine.");
}

static bool check_built_in(const Provider *provider, qsample_error *error) {
    char **names;
    int count;
    if (!succeeded(api()->GetAvailableProviders(&names, &count), QSAMPLE_UNSUPPORTED, "list its providers", error)) {
        return false;
    }
    bool is_found = false;
    for (int index = 0; index < count; index++) is_found |= !strcmp(names[index], provider->name);
    api()->ReleaseStatus(api()->ReleaseAvailableProviders(names, count));
    return is_found || refuse(error, QSAMPLE_UNSUPPORTED, "the %s back end needs a build of ONNX Runtime that has %s, "
                              "and this one does not", provider->backend, provider->name);
}

bool find_provider(Host *host, const char *library, qsample_error *error) {
    const Provider *provider = host->provider;
    if (is_qnn(provider)) return find_device(host, library, error); /* onnxruntime-qnn 2.7 gives its version as 0.1.0 */
    if (provider->kind == ON_WEBGPU) {
        if (!find_device(host, library, error)) return false;
        host->version = device_detail(host, "version");
        return true;
    }
    if (library) {
        return refuse(error, QSAMPLE_BAD_ARGUMENT, "provider_library applies only to the webgpu and qnn back ends, and "
                      "this is %s", provider->backend);
    }
    host->version = provider->kind == ON_NATIVE ? KERNELS_VERSION : runtime_version();
    /* The environment can copy to and from a GPU only once this library, which lies beside its own, is registered. */
    return !provider->name ||
           (check_built_in(provider, error) && register_library(host, LIBRARY("onnxruntime_providers_cuda"), error));
}

static OrtStatus *add_cuda(OrtSessionOptions *options, bool captures) {
    const char *keys[] = {"use_tf32", "enable_cuda_graph"}; /* TF32 would round float32 products to 10 bits */
    const char *values[] = {"0", captures ? "1" : "0"};
    OrtCUDAProviderOptionsV2 *cuda = NULL;
    OrtStatus *status = api()->CreateCUDAProviderOptions(&cuda)
                            ?: api()->UpdateCUDAProviderOptions(cuda, keys, values, 2)
                            ?: api()->SessionOptionsAppendExecutionProvider_CUDA_V2(options, cuda);
    api()->ReleaseCUDAProviderOptions(cuda);
    return status;
}

/* The shapes of the inputs that have a dynamic axis, as in "input_ids:1x128,seed:1x8". */
static void add_shapes(Bytes *text, Ports ports, Run run) {
    FOR_PORTS(port, ports) {
        int64_t shape[MAX_AXES];
        if (!is_dynamic(port)) continue;
        shape_in_run(port, run, shape);
        add_string(text, text->length ? "," : "");
        add_string(text, port->name);
        for (int axis = 0; axis < port->rank; axis++) {
            char size[24];
            snprintf(size, sizeof size, "%c%lld", axis ? 'x' : ':', (long long)shape[axis]);
            add_string(text, size);
        }
    }
}

/* Without a profile that covers every run, the provider builds its engine again for each larger shape. */
static OrtStatus *add_tensorrt(OrtSessionOptions *options, const Signature *signature, Run largest) {
    const char *keys[] = {"trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes"}, *values[3];
    Run least = {.rows = 1, .width = 1, .stops = 1, .biases = 1, .masks = 1}, runs[] = {least, least, largest};
    Bytes shapes[3] = {0};
    OrtStatus *status = NULL;
    for (int index = 0; index < 3; index++) {
        add_shapes(&shapes[index], signature->inputs, runs[index]);
        add_shapes(&shapes[index], signature->state, runs[index]);
        values[index] = string_of(&shapes[index]);
        if (shapes[index].has_failed && !status) status = api()->CreateStatus(ORT_FAIL, "out of memory");
    }
    default_variable("NVIDIA_TF32_OVERRIDE", "0"); /* this provider has no option that keeps float32 whole */
    OrtTensorRTProviderOptionsV2 *tensorrt = NULL;
    status = status ?: api()->CreateTensorRTProviderOptions(&tensorrt)
                    ?: api()->UpdateTensorRTProviderOptions(tensorrt, keys, values, shapes[0].length ? 3 : 0)
                    ?: api()->SessionOptionsAppendExecutionProvider_TensorRT_V2(options, tensorrt);
    api()->ReleaseTensorRTProviderOptions(tensorrt);
    for (int index = 0; index < 3; index++) free_bytes(&shapes[index]);
    return status ?: add_cuda(options, false);
}

static OrtStatus *add_webgpu(const Host *host, OrtSessionOptions *options, bool captures) {
    const char *keys[] = {"enableInt64", "enableGraphCapture"}, *values[] = {"1", captures ? "1" : "0"};
    return api()->DisableMemPattern(options) /* a memory pattern would make tensors start inside a buffer */
               ?: api()->SessionOptionsAppendExecutionProvider_V2(options, host->environment, &host->device, 1, keys,
                                                                  values, 2);
}

/* Qualcomm's library for the NPU lies beside the provider's. */
static OrtStatus *add_qnn(const Host *host, OrtSessionOptions *options) {
    const char *library = device_detail(host, "library_path") ?: "";
    size_t folder = strlen(library);
    while (folder && !strchr("/\\", library[folder - 1])) folder--;
    Bytes path = {0};
    add_bytes(&path, library, folder);
    add_string(&path, LIBRARY("QnnHtp"));
    const char *keys[] = {"backend_path", "soc_model"}, *values[] = {string_of(&path), SNAPDRAGON_X_ELITE};
    size_t count = host->provider->kind == ON_QNN_SIMULATOR ? 2 : 1;
    OrtStatus *status = path.has_failed ? api()->CreateStatus(ORT_FAIL, "out of memory") : NULL;
    status = status ?: api()->AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", "1")
                    ?: api()->SessionOptionsAppendExecutionProvider_V2(options, host->environment, &host->device, 1,
                                                                       keys, values, count);
    free_bytes(&path);
    return status;
}

bool add_provider(const Host *host, OrtSessionOptions *options, const Signature *signature, Run largest, bool captures,
                  qsample_error *error) {
    OrtStatus *status = NULL;
    switch (host->provider->kind) {
    case ON_CPU: break;
    case ON_NATIVE: status = RegisterCustomOps(options, OrtGetApiBase()); break;
    case ON_CUDA: status = add_cuda(options, captures); break;
    case ON_TENSORRT: status = add_tensorrt(options, signature, largest); break;
    case ON_WEBGPU: status = add_webgpu(host, options, captures); break;
    case ON_QNN:
    case ON_QNN_SIMULATOR: status = add_qnn(host, options); break;
    }
    return succeeded(status, QSAMPLE_UNSUPPORTED, "start the provider", error);
}
