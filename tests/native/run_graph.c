/* Run graphs that have no inputs on the native kernels, and write each one's outputs, end to end, to GRAPH.out.
 *
 *   run_graph LIBRARY GRAPH...
 */
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

#define ORT(call) check(ort->call)

static const OrtApi *ort;

static void check(OrtStatus *status) {
    if (!status) return;
    fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
    exit(1);
}

static void run(OrtSession *session, FILE *file) {
    enum { MOST = 16 };
    OrtAllocator *allocator;
    char *names[MOST];
    OrtValue *values[MOST] = {0};
    size_t count, bytes;
    void *data;
    ORT(GetAllocatorWithDefaultOptions(&allocator));
    ORT(SessionGetOutputCount(session, &count));
    for (size_t at = 0; at < count; at++) ORT(SessionGetOutputName(session, at, allocator, &names[at]));
    ORT(Run(session, NULL, NULL, NULL, 0, (const char *const *)names, count, values));
    for (size_t at = 0; at < count; at++) {
        ORT(GetTensorSizeInBytes(values[at], &bytes));
        ORT(GetTensorMutableData(values[at], &data));
        fwrite(data, 1, bytes, file);
    }
}

int main(int argc, char **argv) {
    OrtEnv *env;
    OrtSessionOptions *options;
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    ORT(CreateEnv(ORT_LOGGING_LEVEL_ERROR, "run_graph", &env));
    ORT(CreateSessionOptions(&options));
    ORT(SetIntraOpNumThreads(options, 2));
    ORT(SetSessionGraphOptimizationLevel(options, ORT_DISABLE_ALL));
    ORT(RegisterCustomOpsLibrary_V2(options, argv[1]));
    for (int index = 2; index < argc; index++) {
        char path[4096];
        OrtSession *session;
        snprintf(path, sizeof path, "%s.out", argv[index]);
        FILE *file = fopen(path, "wb");
        ORT(CreateSession(env, argv[index], options, &session));
        run(session, file);
        ort->ReleaseSession(session);
        fclose(file);
    }
    return 0;
}
