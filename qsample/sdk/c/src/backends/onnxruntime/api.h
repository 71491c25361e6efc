/* ONNX Runtime's C API: its table of functions, its errors, its environment and its paths. */
#pragma once

#include <onnxruntime_c_api.h>

#include "base/errors.h"

#define API_VERSION 24
#define LEAST_RUNTIME "1.24"
#if ORT_API_VERSION < API_VERSION
#error "qsample needs the headers of ONNX Runtime 1.24 or later"
#endif

/* Only after `open_environment` has succeeded. */
static inline const OrtApi *api(void) { return OrtGetApiBase()->GetApi(API_VERSION); }
static inline const char *runtime_version(void) { return OrtGetApiBase()->GetVersionString(); }
/* Compares up to four numbers with dots between them, and ignores what follows those. */
bool is_at_least(const char *version, const char *least);

/* Whether `status` is NULL. If not, this releases it, and the message is "ONNX Runtime cannot ACTION: REASON". */
bool succeeded(OrtStatus *status, qsample_code code, const char *action, qsample_error *error);

/* The process's one environment, which counts its users. `ReleaseEnv` ends this use of it. */
bool open_environment(OrtEnv **environment, qsample_error *error);
/* Set an environment variable that the user has not set. */
void default_variable(const char *name, const char *value);

/* A UTF-8 path as ONNX Runtime takes one, for `free`. */
ORTCHAR_T *runtime_path(const char *path, qsample_error *error);
/* Likewise for a provider's library. ONNX Runtime takes any relative path to start at its own folder, which this
 * leaves so only for a bare name. */
ORTCHAR_T *library_path(const char *path, qsample_error *error);
