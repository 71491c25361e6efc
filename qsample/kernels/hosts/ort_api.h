/* The part of ONNX Runtime's C API that the kernels use. Its wheel ships no header, and its table of functions only
 * ever grows at the end, so a function is known by its place. A test holds these declarations to the real header. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifndef ORT_API_VERSION
typedef struct OrtStatus OrtStatus;
typedef struct OrtValue OrtValue;
typedef struct OrtKernelInfo OrtKernelInfo;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtCustomOpDomain OrtCustomOpDomain;
typedef struct OrtSessionOptions OrtSessionOptions;
#endif

enum { API_VERSION = 24, INVALID_ARGUMENT = 2, VARIADIC = 2 };

/* Place, result, name and parameters. */
#define API_FUNCTIONS(X)                                                                                               \
    X(0, OrtStatus *, CreateStatus, unsigned, const char *)                                                            \
    X(2, const char *, GetErrorMessage, const OrtStatus *)                                                             \
    X(26, OrtStatus *, CreateCustomOpDomain, const char *, OrtCustomOpDomain **)                                       \
    X(27, OrtStatus *, CustomOpDomain_Add, OrtCustomOpDomain *, const struct OrtCustomOp *)                            \
    X(28, OrtStatus *, AddCustomOpDomain, OrtSessionOptions *, OrtCustomOpDomain *)                                    \
    X(51, OrtStatus *, GetTensorMutableData, OrtValue *, void **)                                                      \
    X(85, OrtStatus *, KernelInfoGetAttribute_float, const OrtKernelInfo *, const char *, float *)                     \
    X(86, OrtStatus *, KernelInfoGetAttribute_int64, const OrtKernelInfo *, const char *, int64_t *)                   \
    X(87, OrtStatus *, KernelInfoGetAttribute_string, const OrtKernelInfo *, const char *, char *, size_t *)           \
    X(90, OrtStatus *, KernelContext_GetInput, const OrtKernelContext *, size_t, const OrtValue **)                    \
    X(91, OrtStatus *, KernelContext_GetOutput, OrtKernelContext *, size_t, const int64_t *, size_t, OrtValue **)      \
    X(93, void, ReleaseStatus, OrtStatus *)                                                                            \
    X(230, OrtStatus *, KernelInfo_GetInputCount, const OrtKernelInfo *, size_t *)                                     \
    X(231, OrtStatus *, KernelInfo_GetOutputCount, const OrtKernelInfo *, size_t *)                                    \
    X(249, OrtStatus *, KernelInfoGetConstantInput_tensor, const OrtKernelInfo *, size_t, int *, const OrtValue **)    \
    X(274, OrtStatus *, KernelContext_ParallelFor, const OrtKernelContext *, void (*)(void *, size_t), size_t, size_t, \
      void *)                                                                                                          \
    X(414, OrtStatus *, GetTensorElementTypeAndShapeDataReference, const OrtValue *, unsigned *, const int64_t **,     \
      size_t *)

struct OrtCustomOp;

typedef struct {
#define DECLARE(place, result, name, ...) result (*name)(__VA_ARGS__);
    API_FUNCTIONS(DECLARE)
#undef DECLARE
} Api;

typedef void (*AnyFunction)(void);

typedef struct {
    const AnyFunction *(*GetApi)(uint32_t version);
} ApiBase;

/* OrtCustomOp, as version 16 has it. */
typedef struct CustomOp CustomOp;
struct CustomOp {
    uint32_t version;
    AnyFunction CreateKernel;
    const char *(*GetName)(const CustomOp *);
    const char *(*GetExecutionProviderType)(const CustomOp *);
    int (*GetInputType)(const CustomOp *, size_t);
    size_t (*GetInputTypeCount)(const CustomOp *);
    int (*GetOutputType)(const CustomOp *, size_t);
    size_t (*GetOutputTypeCount)(const CustomOp *);
    AnyFunction KernelCompute;
    void (*KernelDestroy)(void *);
    int (*GetInputCharacteristic)(const CustomOp *, size_t);
    int (*GetOutputCharacteristic)(const CustomOp *, size_t);
    int (*GetInputMemoryType)(const CustomOp *, size_t);
    int (*GetVariadicInputMinArity)(const CustomOp *);
    int (*GetVariadicInputHomogeneity)(const CustomOp *);
    int (*GetVariadicOutputMinArity)(const CustomOp *);
    int (*GetVariadicOutputHomogeneity)(const CustomOp *);
    OrtStatus *(*CreateKernelV2)(const CustomOp *, const void *api, const OrtKernelInfo *, void **);
    OrtStatus *(*KernelComputeV2)(void *, OrtKernelContext *);
};

extern Api ort;
