#include "api.h"

#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <windows.h>
#endif

static unsigned long next_number(const char **version) {
    if (**version < '0' || **version > '9') return 0;
    char *end;
    unsigned long number = strtoul(*version, &end, 10);
    *version = end + (*end == '.');
    return number;
}

bool is_at_least(const char *version, const char *least) {
    for (int place = 0; place < 4; place++) {
        unsigned long found = next_number(&version), needed = next_number(&least);
        if (found != needed) return found > needed;
    }
    return true;
}

bool succeeded(OrtStatus *status, qsample_code code, const char *action, qsample_error *error) {
    if (!status) return true;
    const char *reason = api()->GetErrorMessage(status), *banner = "[ONNXRuntimeError] : ";
    if (strstr(reason, banner)) reason = strstr(reason, banner) + strlen(banner); /* a place in its source precedes */
    refuse(error, code, "ONNX Runtime %s cannot %s: %.*s", runtime_version(), action, (int)strcspn(reason, "\n"),
           reason);
    api()->ReleaseStatus(status);
    return false;
}

void default_variable(const char *name, const char *value) {
#ifdef _WIN32
    if (!getenv(name)) _putenv_s(name, value);
#else
    setenv(name, value, false);
#endif
}

bool open_environment(OrtEnv **environment, qsample_error *error) {
    if (!is_at_least(runtime_version(), LEAST_RUNTIME)) {
        return refuse(error, QSAMPLE_UNSUPPORTED, "this library needs ONNX Runtime " LEAST_RUNTIME " or later, and "
                      "this is %s", runtime_version());
    }
    default_variable("ORT_DISABLE_TELEMETRY", "1"); /* only this stops the event that CreateEnv itself would send */
    OrtStatus *status = api()->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "qsample", environment);
    return succeeded(status ?: api()->DisableTelemetryEvents(*environment), QSAMPLE_UNSUPPORTED, "start", error);
}

ORTCHAR_T *runtime_path(const char *path, qsample_error *error) {
    size_t room = strlen(path) + 1; /* UTF-16 takes no more units than UTF-8 takes bytes */
    ORTCHAR_T *converted = new_zeros(room, sizeof *converted, error);
#ifdef _WIN32
    if (converted) MultiByteToWideChar(CP_UTF8, 0, path, -1, converted, (int)room);
#else
    if (converted) memcpy(converted, path, room);
#endif
    return converted;
}

ORTCHAR_T *library_path(const char *path, qsample_error *error) {
    ORTCHAR_T *given = runtime_path(path, error);
    if (!given || !strpbrk(path, "/\\")) return given;
#ifdef _WIN32
    ORTCHAR_T *whole = _wfullpath(NULL, given, 0);
#else
    ORTCHAR_T *whole = realpath(given, NULL);
#endif
    free(given);
    if (!whole) refuse(error, QSAMPLE_BAD_ARGUMENT, "provider_library: cannot find %.300s", path);
    return whole;
}
