/* ONNX Runtime as the host: the operators are custom operators of its graphs. */
#include "../chain/chain.h"
#include "../sampler/sampler.h"
#include "../sampler/scorer.h"
#include "../system/system.h"
#include "ort_api.h"

enum { CUSTOM_OP_VERSION = 16, UNDEFINED_TYPE = 0, REQUIRED = 0, OPTIONAL = 1 };

typedef struct {
    CustomOp base;
    const Operator *operator;
} Registered;

Api ort;

static bool succeeded(Node *node, OrtStatus *status) {
    if (!status) return true;
    fail(node, "%s", ort.GetErrorMessage(status));
    ort.ReleaseStatus(status);
    return false;
}

static bool was_found(OrtStatus *status) {
    if (status) ort.ReleaseStatus(status);
    return !status;
}

/* A node's `own` is an OrtKernelInfo while its operator is made, and an OrtKernelContext while that runs. */

static bool find_int(Node *node, const char *name, int64_t *value) {
    return was_found(ort.KernelInfoGetAttribute_int64(node->own, name, value));
}

static bool find_float(Node *node, const char *name, float *value) {
    return was_found(ort.KernelInfoGetAttribute_float(node->own, name, value));
}

static bool find_text(Node *node, const char *name, char *value, size_t size) {
    return was_found(ort.KernelInfoGetAttribute_string(node->own, name, value, &size));
}

static bool describe(Node *node, const OrtValue *value, Tensor *tensor) {
    unsigned type;
    size_t rank;
    if (!value ||
        !succeeded(node, ort.GetTensorElementTypeAndShapeDataReference(value, &type, &tensor->shape, &rank))) {
        return false;
    }
    tensor->type = (int)type;
    tensor->rank = (int)rank;
    tensor->is_state = false;
    return succeeded(node, ort.GetTensorMutableData((OrtValue *)value, &tensor->data));
}

static bool find_constant(Node *node, int index, Tensor *tensor) {
    int is_constant = 0;
    const OrtValue *value = NULL;
    return succeeded(node, ort.KernelInfoGetConstantInput_tensor(node->own, index, &is_constant, &value)) &&
           is_constant && describe(node, value, tensor);
}

static bool find_input(Node *node, int index, Tensor *tensor) {
    const OrtValue *value = NULL;
    return succeeded(node, ort.KernelContext_GetInput(node->own, index, &value)) && describe(node, value, tensor);
}

static void *output_memory(Node *node, int index, int rank, const int64_t *shape) {
    OrtValue *value = NULL;
    void *data = NULL;
    if (succeeded(node, ort.KernelContext_GetOutput((OrtKernelContext *)node->own, index, shape, rank, &value)) &&
        value) {
        succeeded(node, ort.GetTensorMutableData(value, &data));
    }
    return data;
}

static bool in_parallel(Node *node, Task *task, int count, void *argument) {
    return succeeded(node, ort.KernelContext_ParallelFor(node->own, task, count, 0, argument));
}

static const Host HOST = {
    false, find_int, find_float, find_text, find_constant, find_input, output_memory, in_parallel,
};

static const Operator *operator_of(const CustomOp *op) { return ((const Registered *)op)->operator; }

static OrtStatus *status_of(const Node *node) {
    return has_failed(node) ? ort.CreateStatus(INVALID_ARGUMENT, node->error) : NULL;
}

static const char *name(const CustomOp *op) { return operator_of(op)->name; }
static const char *on_cpu(UNUSED const CustomOp *op) { return NULL; }
static int no(UNUSED const CustomOp *op) { return 0; }
static int one(UNUSED const CustomOp *op) { return 1; }
static int default_memory(UNUSED const CustomOp *op, UNUSED size_t index) { return 0; }

/* ONNX Runtime is told of any number of inputs of any types. The operators check them. */
static size_t input_kinds(UNUSED const CustomOp *op) { return 1; }
static int input_type(UNUSED const CustomOp *op, UNUSED size_t index) { return UNDEFINED_TYPE; }
static int input_presence(UNUSED const CustomOp *op, UNUSED size_t index) { return VARIADIC; }

static size_t output_kinds(const CustomOp *op) { return MAX(1, operator_of(op)->output_count); }
static int output_type(const CustomOp *op, size_t index) { return operator_of(op)->output_types[index]; }

static int output_presence(const CustomOp *op, size_t index) {
    const Operator *operator = operator_of(op);
    if (!operator->output_count) return VARIADIC;
    return (int)index < operator->output_count - operator->optional_outputs ? REQUIRED : OPTIONAL;
}

static OrtStatus *create(const CustomOp *op, UNUSED const void *api, const OrtKernelInfo *info, void **kernel) {
    Node node = {.host = &HOST, .own = info, .step = -1};
    size_t inputs = 0, outputs = 0;
    succeeded(&node, ort.KernelInfo_GetInputCount(info, &inputs));
    succeeded(&node, ort.KernelInfo_GetOutputCount(info, &outputs));
    node.inputs = (int)inputs;
    node.outputs = (int)outputs;
    *kernel = operator_of(op)->create(&node);
    if (has_failed(&node)) {
        operator_of(op)->destroy(*kernel);
        *kernel = NULL;
    }
    return status_of(&node);
}

static OrtStatus *run(const Operator *operator, void *kernel, OrtKernelContext *context) {
    Node node = {.host = &HOST, .own = context, .step = -1};
    operator->run(kernel, &node);
    return status_of(&node);
}

static OrtStatus *run_chain(void *kernel, OrtKernelContext *context) { return run(&CHAIN, kernel, context); }
static OrtStatus *run_sampler(void *kernel, OrtKernelContext *context) { return run(&SAMPLER, kernel, context); }
static OrtStatus *run_scorer(void *kernel, OrtKernelContext *context) { return run(&SCORER, kernel, context); }

static Registered registered(const Operator *operator, OrtStatus *(*compute)(void *, OrtKernelContext *)) {
    CustomOp base = {
        .version = CUSTOM_OP_VERSION,
        .GetName = name,
        .GetExecutionProviderType = on_cpu,
        .GetInputType = input_type,
        .GetInputTypeCount = input_kinds,
        .GetOutputType = output_type,
        .GetOutputTypeCount = output_kinds,
        .KernelDestroy = operator->destroy,
        .GetInputCharacteristic = input_presence,
        .GetOutputCharacteristic = output_presence,
        .GetInputMemoryType = default_memory,
        .GetVariadicInputMinArity = one,
        .GetVariadicInputHomogeneity = no,
        .GetVariadicOutputMinArity = one,
        .GetVariadicOutputHomogeneity = one,
        .CreateKernelV2 = create,
        .KernelComputeV2 = compute,
    };
    return (Registered){base, operator};
}

/* One domain serves every session, and lasts as long as the process. */
static OrtStatus *make_domain(const AnyFunction *table, OrtCustomOpDomain **made) {
    static Registered operators[3];
#define FIND(place, result, name, ...) ort.name = (result(*)(__VA_ARGS__))table[place];
    API_FUNCTIONS(FIND)
    operators[0] = registered(&CHAIN, run_chain);
    operators[1] = registered(&SAMPLER, run_sampler);
    operators[2] = registered(&SCORER, run_scorer);

    OrtCustomOpDomain *domain;
    OrtStatus *status = ort.CreateCustomOpDomain("qsample", &domain);
    for (int index = 0; !status && index < LENGTH(operators); index++) {
        status = ort.CustomOpDomain_Add(domain, (const struct OrtCustomOp *)&operators[index]);
    }
    if (!status) *made = domain;
    return status;
}

EXPORTED OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const ApiBase *base) {
    static Lock lock = UNLOCKED;
    static OrtCustomOpDomain *domain;
    const AnyFunction *table = base->GetApi(API_VERSION);
    if (!table) {
        OrtStatus *(*create_status)(unsigned, const char *) =
            (OrtStatus * (*)(unsigned, const char *)) base->GetApi(1)[0];
        return create_status(INVALID_ARGUMENT, "qsample's kernels need a later ONNX Runtime");
    }
    take_lock(&lock);
    OrtStatus *status = domain ? NULL : make_domain(table, &domain);
    leave_lock(&lock);
    return status ? status : ort.AddCustomOpDomain(options, domain);
}
