#include "model.h"

#include <stdlib.h>

#include "base/numbers.h"

enum { MOST_SLOTS = 1024, MOST_THREADS = 1024 };

static bool read_count(qsample_setting option, int32_t least, int32_t most, int32_t *count, qsample_error *error) {
    uint64_t number;
    if (read_integer(option.value, &number) && number >= (uint64_t)least && number <= (uint64_t)most) {
        *count = (int32_t)number;
        return true;
    }
    return refuse(error, QSAMPLE_BAD_ARGUMENT, "%s must be an integer between %d and %d, got %.60s", option.name, least,
                  most, option.value);
}

static bool read_option(qsample_setting option, Options *options, qsample_error *error) {
    const char *name = option.name, *value = option.value;
    if (!strcmp(name, "slots")) return read_count(option, 1, MOST_SLOTS, &options->slots, error);
    if (!strcmp(name, "threads")) return read_count(option, 1, MOST_THREADS, &options->threads, error);
    if (!strcmp(name, "max_context")) return read_count(option, 2, MAX_POSITION / 2, &options->max_context, error);
    if (!strcmp(name, "backend")) {
        options->backend = strcmp(value, "auto") ? value : NULL;
    } else if (!strcmp(name, "provider_library")) {
        options->provider_library = value;
    } else if (strcmp(name, "kv_cache")) {
        return refuse(error, QSAMPLE_BAD_ARGUMENT, "unknown option \"%.60s\". The options are backend, kv_cache, "
                      "max_context, provider_library, slots and threads.", name);
    } else if (strcmp(value, "float32") && strcmp(value, "float16") && strcmp(value, "int8")) {
        return refuse(error, QSAMPLE_BAD_ARGUMENT, "kv_cache must be one of float32, float16, int8, got %.60s", value);
    } else {
        options->kv_cache = value;
    }
    return true;
}

/* What keeps the kernels from running a bundle by themselves, or NULL if nothing does. */
static const char *obstacle(const Bundle *bundle, Options options) {
    if (options.backend && strcmp(options.backend, "native")) return "a backend other than native";
    if (cJSON_GetArraySize(member(member(bundle->manifest, "processing"), "own"))) {
        return "a bundle with processors of its own";
    }
    return member(bundle->manifest, "program") ? NULL : "a bundle with no program";
}

static Backend *open_backend(Bundle *bundle, Options options, qsample_error *error) {
    const char *kind = as_string(member(bundle->manifest, "kind"), "unknown");
    if (strcmp(kind, "model") || cJSON_GetArraySize(member(bundle->manifest, "ranks"))) {
        refuse(error, QSAMPLE_UNSUPPORTED, "%.200s is a bundle of the kind \"%.40s\", which the C library does not run",
               string_of(&bundle->folder), strcmp(kind, "model") ? kind : "split model");
        return NULL;
    }
    if (!obstacle(bundle, options)) return open_program(bundle, options, error);
#ifdef QSAMPLE_WITH_ONNXRUNTIME
    return open_graph(bundle, options, error);
#else
    refuse(error, QSAMPLE_UNSUPPORTED, "%s needs ONNX Runtime. Build the library with QSAMPLE_WITH_ONNXRUNTIME.",
           obstacle(bundle, options));
    return NULL;
#endif
}

/* A bundle whose tokenizer or template the tables do not cover still opens. Whatever needs them is refused later. */
static bool open_text(qsample_model *model, qsample_error *error) {
    model->tokenizer = open_tokenizer(&model->bundle, &model->without_text);
    if (model->tokenizer) model->chat = open_chat(&model->bundle, model->tokenizer, &model->without_chat);
    else model->without_chat = model->without_text;
    if (model->chat || model->without_chat.code == QSAMPLE_UNSUPPORTED) return true;
    *error = model->without_chat;
    return false;
}

static bool open_parts(qsample_model *model, const char *folder, const qsample_setting *given, qsample_error *error) {
    Options options = {0};
    for (; given && given->name; given++) {
        if (given->value && !read_option(*given, &options, error)) return false;
    }
    if (!open_bundle(&model->bundle, folder, error)) return false;
    if (!(model->backend = open_backend(&model->bundle, options, error))) return false;
    size_t slots = (size_t)model->backend->slots;
    return (model->slots = new_zeros(slots, sizeof *model->slots, error)) &&
           (model->chunks = new_zeros(slots, sizeof *model->chunks, error)) &&
           (model->draws = new_zeros(slots, sizeof *model->draws, error)) && open_text(model, error) &&
           run_self_test(model->backend, &model->bundle, error);
}

qsample_code qsample_open(const char *bundle, const qsample_setting *options, qsample_model **opened,
                          qsample_error *error) {
    qsample_error own = {0};
    qsample_model *model = NULL;
    if (!bundle || !opened) refuse(&own, QSAMPLE_BAD_ARGUMENT, "%s is NULL", bundle ? "model" : "bundle");
    else model = new_zeros(1, sizeof *model, &own);
    if (model) {
        open_lock(&model->lock);
        open_condition(&model->changed);
    }
    if (model && !open_parts(model, bundle, options, &own)) {
        qsample_close(model);
        model = NULL;
    }
    if (opened) *opened = model;
    return report(&own, error);
}

qsample_details qsample_describe(const qsample_model *model) {
    if (!model) return (qsample_details){.backend = ""};
    const Backend *backend = model->backend;
    return (qsample_details){backend->name, backend->max_context, model->bundle.vocab_size, backend->slots,
                             model->tokenizer != NULL, model->chat != NULL};
}

void qsample_close(qsample_model *model) {
    if (!model) return;
    while (model->requests) qsample_release(model->requests);
    for (int32_t at = 0; model->slots && at < model->backend->slots; at++) free_ids(&model->slots[at].tokens);
    free(model->slots);
    free(model->chunks);
    free(model->draws);
    if (model->backend) model->backend->close(model->backend);
    close_chat(model->chat);
    close_tokenizer(model->tokenizer);
    close_bundle(&model->bundle);
    close_condition(&model->changed);
    close_lock(&model->lock);
    free(model);
}
