/* Generate from a bundle with ONNX Runtime's C API. Token ids in, token ids out.
 *
 *   cc generate.c -I$HEADERS -L$LIBRARIES -lonnxruntime -lcjson -o generate
 *   ./generate BUNDLE seed=7 temperature=0.8 max_tokens=32 6403 1980 253 655
 *
 * With kernels=FILE, the library that `qsample env` names, it runs the native graph in place of model.onnx.
 */
#include <cjson/cJSON.h>
#include <onnxruntime_c_api.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FAIL(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), exit(1))
#define ORT(call) check(ort->call)
#define GET cJSON_GetObjectItemCaseSensitive
#define KERNELS "kernels="

enum { IDLE = 1, MAX_RANK = 5 }; /* IDLE: the status of a row that is still inside its prompt */

static const OrtApi *ort;
static OrtAllocator *allocator;
static OrtIoBinding *binding;
static const cJSON *signature;

static void check(OrtStatus *status) {
    if (status) FAIL("ONNX Runtime: %s", ort->GetErrorMessage(status));
}

static cJSON *read_json(const char *path) {
    FILE *file = fopen(path, "rb");
    char *text = NULL;
    size_t capacity = 0;
    cJSON *json = file && getdelim(&text, &capacity, '\0', file) > 0 ? cJSON_Parse(text) : NULL;
    if (!json) FAIL("cannot read %s", path);
    free(text);
    fclose(file);
    return json;
}

static const cJSON *find_port(const char *group, const char *name) {
    const cJSON *port;
    cJSON_ArrayForEach(port, GET(signature, group)) {
        if (!strcmp(GET(port, "name")->valuestring, name)) return port;
    }
    FAIL("%s is not among the graph's %s", name, group);
}

/* Bind a new tensor for one slot, filled with `fill`, and return its data. The binding keeps it alive until the name
 * is bound again. Any dynamic axis but the first gets the size `width`. */
static void *bind_port(const cJSON *port, bool is_input, int width, double fill) {
    int64_t shape[MAX_RANK], count = 1;
    size_t rank = 0;
    const cJSON *axis;
    cJSON_ArrayForEach(axis, GET(port, "shape")) {
        int length = cJSON_IsNumber(axis) ? axis->valueint : rank ? width : 1;
        count *= shape[rank++] = length;
    }
    const char *name = GET(port, "name")->valuestring, *dtype = GET(port, "dtype")->valuestring;
    bool is_float = !strcmp(dtype, "float32"), is_int = !strcmp(dtype, "int32");
    if (!is_float && !is_int && strcmp(dtype, "bool")) FAIL("%s is %s: export with --dtype float32", name, dtype);
    ONNXTensorElementDataType type = is_float ? ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT
                                     : is_int ? ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32
                                              : ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL;
    OrtValue *value;
    void *data;
    ORT(CreateTensorAsOrtValue(allocator, shape, rank, type, &value));
    ORT(GetTensorMutableData(value, &data));
    for (int64_t i = 0; i < count; i++) {
        if (is_float) ((float *)data)[i] = fill;
        else if (is_int) ((int32_t *)data)[i] = fill;
        else ((bool *)data)[i] = fill;
    }
    /* Each piece of state is one buffer, bound as both input and output. */
    const char *output = is_input ? cJSON_GetStringValue(GET(port, "output")) : name;
    if (is_input) ORT(BindInput(binding, name, value));
    if (output) ORT(BindOutput(binding, output, value));
    ort->ReleaseValue(value);
    return data;
}

static void *feed(const char *name, int width, double fill) {
    return bind_port(find_port("inputs", name), true, width, fill);
}

static double number(const char *text) {
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end) FAIL("not a number: %s", text);
    return value;
}

int main(int argc, char **argv) {
    if (argc < 3) FAIL("usage: %s BUNDLE [NAME=VALUE ...] ID [ID ...]", argv[0]);
    char path[4096];
    snprintf(path, sizeof path, "%s/qsample.json", argv[1]);
    cJSON *manifest = read_json(path);
    const cJSON *generation = GET(manifest, "generation"), *eos = GET(generation, "eos_token_ids"), *item;
    int max_context = GET(manifest, "max_context")->valueint, max_chunk = GET(manifest, "max_chunk")->valueint;
    const char *kernels = NULL;
    for (int i = 2; i < argc; i++) {
        if (!strncmp(argv[i], KERNELS, strlen(KERNELS))) kernels = argv[i] + strlen(KERNELS);
    }
    signature = GET(kernels ? GET(GET(manifest, "graph_details"), "native") : manifest, "signature");
    if (!signature) FAIL("%s has no native graph", argv[1]);

    OrtEnv *env;
    OrtSessionOptions *options;
    OrtSession *session;
    if (!(ort = OrtGetApiBase()->GetApi(ORT_API_VERSION))) FAIL("ONNX Runtime is older than its headers");
    ORT(CreateEnv(ORT_LOGGING_LEVEL_ERROR, "generate", &env));
    ORT(CreateSessionOptions(&options));
    snprintf(path, sizeof path, "%s/%s", argv[1], kernels ? "model.native.onnx" : "model.onnx");
    if (kernels) ORT(RegisterCustomOpsLibrary_V2(options, kernels));
    ORT(CreateSession(env, path, options, &session));
    ORT(CreateIoBinding(session, &binding));
    ORT(GetAllocatorWithDefaultOptions(&allocator));

    cJSON_ArrayForEach(item, GET(signature, "inputs")) bind_port(item, true, 1, GET(item, "neutral")->valuedouble);
    cJSON_ArrayForEach(item, GET(signature, "state")) bind_port(item, true, 1, 0);
    const int32_t *token = bind_port(find_port("outputs", "tokens"), false, 1, 0);
    const int32_t *status = bind_port(find_port("outputs", "status"), false, 1, 0);

    /* Admit the request: the checkpoint's defaults, then the command line. */
    double max_tokens = 32;
    uint64_t seed = 0;
    int32_t *ids = calloc(max_context, sizeof *ids);
    int length = 0, num_eos = cJSON_GetArraySize(eos);
    cJSON_ArrayForEach(item, GET(generation, "defaults")) {
        if (!strcmp(item->string, "max_tokens")) max_tokens = item->valuedouble;
        else feed(item->string, 1, item->valuedouble);
    }
    for (int i = 2; i < argc; i++) {
        if (!strncmp(argv[i], KERNELS, strlen(KERNELS))) continue;
        char *value = strchr(argv[i], '=');
        if (value) *value++ = '\0';
        double given = number(value ? value : argv[i]);
        if (!value) {
            if (!(given >= 0 && given < GET(manifest, "vocab_size")->valueint)) FAIL("no token has the id %s", argv[i]);
            if (length + 1 >= max_context) FAIL("the prompt must have fewer than %d tokens", max_context);
            ids[length++] = given;
        } else if (!strcmp(argv[i], "seed")) seed = strtoull(value, NULL, 10);
        else if (!strcmp(argv[i], "max_tokens")) max_tokens = given;
        else feed(argv[i], 1, given);
    }
    if (!length) FAIL("the prompt is empty");
    feed("prompt_length", 1, length);
    int32_t *seed_bytes = feed("seed", 1, 0), *stop_ids = feed("stop_token_ids", num_eos ? num_eos : 1, -1);
    for (int i = 0; i < 8; i++) seed_bytes[i] = seed >> 8 * i & 255;
    for (int i = 0; i < num_eos; i++) stop_ids[i] = cJSON_GetArrayItem(eos, i)->valueint;

    bool stopped = false;
    double end = length + max_tokens < max_context ? length + max_tokens : max_context;
    for (int fed = 0; !stopped && length < end;) {
        int count = length - fed < max_chunk ? length - fed : max_chunk;
        memcpy(feed("input_ids", count, 0), ids + fed, count * sizeof *ids);
        if (cJSON_IsObject(GET(manifest, "vision"))) { /* every token is text */
            feed("image_embeddings", count, 0);
            feed("image_remaining", count, 0);
        }
        feed("num_tokens", 1, count);
        feed("start_position", 1, fed);
        feed("reset", 1, fed == 0);
        ORT(RunWithBinding(session, NULL, binding));
        fed += count;
        if (*status == IDLE) continue;
        if (*token < 0) FAIL("no token could be drawn: status %d", *status);
        printf("%d\n", ids[length++] = *token);
        fflush(stdout);
        for (int i = 0; i < num_eos; i++) stopped |= *token == stop_ids[i];
    }

    free(ids);
    ort->ReleaseIoBinding(binding);
    ort->ReleaseSession(session);
    ort->ReleaseSessionOptions(options);
    ort->ReleaseEnv(env);
    cJSON_Delete(manifest);
    return 0;
}
