/* A bundle's folder: its manifest, and its files, each of which is verified when it is first read. */
#pragma once

#include "base/errors.h"
#include "base/files.h"
#include "base/json.h"
#include "base/lists.h"
#include "generated/limits.h"

typedef struct BundleFile BundleFile;

typedef struct {
    Bytes folder;
    cJSON *manifest;
    int32_t vocab_size, max_context, max_chunk; /* the last two are the graphs' */
    Ids eos_token_ids;
    int32_t bos_token_id; /* or -1 */
    BundleFile *files;    /* those that have been read */
} Bundle;

/* `bundle` starts as zeros, and needs `close_bundle` even after a failure. */
bool open_bundle(Bundle *bundle, const char *folder, qsample_error *error);
void close_bundle(Bundle *bundle);

/* Refuse the bundle, with a message that begins "FOLDER is damaged: ". Returns false. */
bool damaged(const Bundle *bundle, qsample_error *error, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* Whether the manifest lists a file. */
bool has_file(const Bundle *bundle, const char *name);
/* A listed file's verified bytes, which last as long as the bundle. They take memory only once they are read. */
const MappedFile *file_bytes(Bundle *bundle, const char *name, qsample_error *error);
/* A listed file's path, once it is verified. It lasts as long as the bundle. */
const char *file_path(Bundle *bundle, const char *name, qsample_error *error);
/* Stop holding in memory what has been read of those bytes, most of which the kernels have copied. */
void evict_files(const Bundle *bundle);
/* A listed file's JSON, for `cJSON_Delete`. */
cJSON *file_json(Bundle *bundle, const char *name, qsample_error *error);
