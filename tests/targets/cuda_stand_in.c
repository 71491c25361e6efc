// CUDA with no GPU: enough for ONNX Runtime's real provider to open sessions, and to run all that it does on the host.
// Device memory is host memory and kernels do nothing, so results mean nothing. What the provider asks for is counted.
// cuda_stand_in.py adds every other function that the provider imports, as one that just succeeds.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS, HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2, DEVICE_TO_DEVICE = 3 };

long launches, uploads, downloads, captures, replays;
long spoilers;  // calls in a capture that CUDA refuses, or that a replay would repeat with stale host memory
long true_conditions;  // how many of the next conditions of an If or a Loop hold
static int capturing;

static int handle(void **out) {
    *out = calloc(1, 64);
    return SUCCESS;
}

static int outside_capture(void) {
    spoilers += capturing;
    return SUCCESS;
}

// An A100, by the offsets of CUDA 13's cudaDeviceProp.
int cudaGetDeviceProperties(char *properties, int device) {
    const int integers[][2] = {
        {304, 65536},                                    // registers
        {308, 32},                                       // warp size
        {320, 1024},                                     // threads in a block,
        {324, 1024},      {328, 1024},  {332, 64},       // and by axis
        {336, INT32_MAX}, {340, 65535}, {344, 65535},    // blocks by axis
        {360, 8},         {364, 0},                      // compute capability
        {384, 108},                                      // multiprocessors
        {296, 48 << 10},                                 // shared memory
    };
    memset(properties, 0, 1008);
    for (size_t i = 0; i < sizeof integers / sizeof *integers; i++) *(int *)(properties + integers[i][0]) = integers[i][1];
    return SUCCESS;
}

int cudaGetDeviceCount(int *count) { return *count = 1, SUCCESS; }
int cudaGetDevice(int *device) { return *device = 0, SUCCESS; }
int cudaDriverGetVersion(int *version) { return *version = 13000, SUCCESS; }
int cudaRuntimeGetVersion(int *version) { return *version = 13000, SUCCESS; }
int cudaMemGetInfo(size_t *unused, size_t *total) { return *unused = *total = 1ul << 33, SUCCESS; }
const char *cudaGetErrorName(int error) { return "stand-in"; }
const char *cudaGetErrorString(int error) { return "stand-in"; }

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
    enum { WARP = 10, MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76 };
    *value = attribute == WARP ? 32 : attribute == MULTIPROCESSORS ? 108 : attribute == MAJOR ? 8 : 48 << 10;
    if (attribute == MINOR) *value = 0;
    return SUCCESS;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { return *blocks = 2, SUCCESS; }
int cudaStreamCreate(void **stream) { return handle(stream); }
int cudaStreamCreateWithFlags(void **stream) { return handle(stream); }
int cudaEventCreateWithFlags(void **event) { return handle(event); }
int cublasCreate_v2(void **library) { return handle(library); }
int cudnnCreate(void **library) { return handle(library); }
int cublasLtCreate(void **library) { return handle(library); }

int cudaMalloc(void **out, size_t size) { return outside_capture(), posix_memalign(out, 256, size); }
int cudaMallocHost(void **out, size_t size) { return cudaMalloc(out, size); }
int cudaFree(void *memory) { return free(memory), outside_capture(); }
int cudaFreeHost(void *memory) { return cudaFree(memory); }
int cudaMemset(void *target, int byte, size_t size) { return memset(target, byte, size), outside_capture(); }

int cudaMemcpyAsync(void *target, const void *source, size_t size, int kind) {
    memmove(target, source, size);
    uploads += kind == HOST_TO_DEVICE;
    downloads += kind == DEVICE_TO_HOST;
    if (kind == DEVICE_TO_HOST && size == 1) *(char *)target = true_conditions-- > 0;
    return kind == DEVICE_TO_DEVICE ? SUCCESS : outside_capture();
}

int cudaMemcpy(void *target, const void *source, size_t size, int kind) {
    return cudaMemcpyAsync(target, source, size, kind), outside_capture();
}

int cudaStreamSynchronize(void) { return outside_capture(); }
int cudaDeviceSynchronize(void) { return outside_capture(); }

int __cudaLaunchKernel(void) { return launches++, SUCCESS; }
int cudaLaunchKernel(void) { return launches++, SUCCESS; }
int cudaLaunchKernelExC(void) { return launches++, SUCCESS; }
int cudnnReduceTensor(void) { return launches++, SUCCESS; }
int cublasGemmEx(void) { return launches++, SUCCESS; }
int cublasGemmStridedBatchedEx(void) { return launches++, SUCCESS; }

int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *argument) {
    return function(argument), outside_capture();
}

int cudaStreamBeginCapture(void) { return capturing = 1, captures++, SUCCESS; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = capturing, SUCCESS; }
int cudaStreamEndCapture(void *stream, void **graph) { return capturing = 0, handle(graph); }
int cudaGraphInstantiate(void **executable) { return handle(executable); }
int cudaGraphLaunch(void) { return replays++, SUCCESS; }
