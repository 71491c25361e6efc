#include "bundle.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "checksums.h"

#define MANIFEST "qsample.json"
enum { FORMAT_VERSION = 3, LARGEST_JSON = 1 << 26 };

struct BundleFile {
    BundleFile *next;
    const cJSON *listing; /* its entry in the manifest */
    Bytes path;
    MappedFile bytes;
};

bool damaged(const Bundle *bundle, qsample_error *error, const char *format, ...) {
    char reason[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    return refuse(error, QSAMPLE_BAD_BUNDLE, "%.200s is damaged: %s", string_of(&bundle->folder), reason);
}

static bool map_named(const Bundle *bundle, const char *name, BundleFile *file, qsample_error *error) {
    add_string(&file->path, string_of(&bundle->folder));
    add_string(&file->path, "/");
    add_string(&file->path, name);
    if (file->path.has_failed) return out_of_memory(error);
    const char *reason = map_file(file->path.data, &file->bytes);
    return !reason || refuse(error, QSAMPLE_BAD_BUNDLE, "cannot read %.300s: %s", file->path.data, reason);
}

static void close_file(BundleFile *file) {
    unmap_file(&file->bytes);
    free_bytes(&file->path);
}

static cJSON *parse(const Bundle *bundle, const char *name, const MappedFile *file, qsample_error *error) {
    errno = 0;
    cJSON *parsed = file->size && file->size <= LARGEST_JSON ? cJSON_ParseWithLength(file->data, file->size) : NULL;
    if (!parsed && errno == ENOMEM) out_of_memory(error);
    else if (!parsed) damaged(bundle, error, "%s is not JSON of at most %d MiB", name, LARGEST_JSON >> 20);
    evict_file_pages(file, 0, file->size);
    return parsed;
}

static bool check_keys(const Bundle *bundle, qsample_error *error) {
    FOR_EACH(expected, member(bundle->manifest, "key_checksums")) {
        const char *key = expected->string ? expected->string : "";
        char found[CHECKSUM_BYTES];
        if (!strcmp(key, "generation")) continue; /* no graph depends on it, so a user may edit it */
        if (!key_checksum(member(bundle->manifest, key), found)) return out_of_memory(error);
        if (is_string(expected, found)) continue;
        return damaged(bundle, error, MANIFEST ": %.40s was edited, and only an export can change it", key);
    }
    return true;
}

static bool read_size(const Bundle *bundle, const char *key, int32_t most, int32_t *size, qsample_error *error) {
    *size = (int32_t)as_integer(member(bundle->manifest, key), 1, most, 0);
    return *size || damaged(bundle, error, MANIFEST ": %s must be between 1 and %d", key, most);
}

static bool read_generation(Bundle *bundle, qsample_error *error) {
    const cJSON *generation = member(bundle->manifest, "generation");
    bundle->bos_token_id = (int32_t)as_integer(member(generation, "bos_token_id"), 0, bundle->vocab_size - 1, -1);
    const cJSON *eos = member(generation, "eos_token_ids");
    bool are_ids = !eos || cJSON_IsArray(eos);
    FOR_EACH(each, eos) {
        int64_t id = as_integer(each, 0, INT32_MAX, -1);
        are_ids &= id >= 0;
        if (id >= 0 && id < bundle->vocab_size) add_id(&bundle->eos_token_ids, (int32_t)id);
    }
    if (!are_ids) return damaged(bundle, error, MANIFEST ": generation.eos_token_ids must be a list of token ids");
    return !bundle->eos_token_ids.has_failed || out_of_memory(error);
}

bool open_bundle(Bundle *bundle, const char *folder, qsample_error *error) {
    BundleFile file = {0};
    add_string(&bundle->folder, folder);
    if (bundle->folder.has_failed) return out_of_memory(error);
    if (map_named(bundle, MANIFEST, &file, error)) bundle->manifest = parse(bundle, MANIFEST, &file.bytes, error);
    close_file(&file);
    if (!bundle->manifest) return false;

    int32_t version;
    if (!read_size(bundle, "format_version", INT32_MAX, &version, error)) return false;
    if (version > FORMAT_VERSION) {
        return refuse(error, QSAMPLE_UNSUPPORTED, "%.200s has format %d, which is from a later qsample. "
                      "Upgrade this library.", folder, version);
    }
    return check_keys(bundle, error) && read_size(bundle, "vocab_size", MAX_VOCAB, &bundle->vocab_size, error) &&
           read_size(bundle, "max_context", MAX_POSITION, &bundle->max_context, error) &&
           read_size(bundle, "max_chunk", MAX_CHUNK, &bundle->max_chunk, error) && read_generation(bundle, error);
}

void close_bundle(Bundle *bundle) {
    for (BundleFile *file; (file = bundle->files); free(file)) {
        bundle->files = file->next;
        close_file(file);
    }
    cJSON_Delete(bundle->manifest);
    free_ids(&bundle->eos_token_ids);
    free_bytes(&bundle->folder);
}

static const cJSON *listing_of(const Bundle *bundle, const char *name) {
    return member(member(bundle->manifest, "files"), name);
}

bool has_file(const Bundle *bundle, const char *name) { return listing_of(bundle, name); }

static bool verify(const Bundle *bundle, const char *name, const BundleFile *file, qsample_error *error) {
    int64_t size = as_integer(member(file->listing, "size"), 0, (int64_t)1 << 52, -1);
    if ((uint64_t)size != file->bytes.size) {
        return damaged(bundle, error, "%.80s has %llu bytes, and should have %lld. Copy or export it again.", name,
                       (unsigned long long)file->bytes.size, (long long)size);
    }
    char found[CHECKSUM_BYTES];
    if (!file_checksum(&file->bytes, found)) return out_of_memory(error);
    return is_string(member(file->listing, "xxh3_128"), found) ||
           damaged(bundle, error, "%.80s does not have its checksum. Copy or export it again.", name);
}

static const BundleFile *verified(Bundle *bundle, const char *name, qsample_error *error) {
    const cJSON *listing = listing_of(bundle, name);
    if (!listing || strpbrk(name, "/\\:")) {
        damaged(bundle, error, MANIFEST " lists no file named %.80s", name ? name : "null");
        return NULL;
    }
    BundleFile *file = bundle->files;
    while (file && file->listing != listing) file = file->next;
    if (file || !(file = new_zeros(1, sizeof *file, error))) return file;

    *file = (BundleFile){.next = bundle->files, .listing = listing};
    if (map_named(bundle, name, file, error) && verify(bundle, name, file, error)) return bundle->files = file;
    close_file(file);
    free(file);
    return NULL;
}

const MappedFile *file_bytes(Bundle *bundle, const char *name, qsample_error *error) {
    const BundleFile *file = verified(bundle, name, error);
    return file ? &file->bytes : NULL;
}

const char *file_path(Bundle *bundle, const char *name, qsample_error *error) {
    const BundleFile *file = verified(bundle, name, error);
    return file ? file->path.data : NULL;
}

void evict_files(const Bundle *bundle) {
    for (const BundleFile *file = bundle->files; file; file = file->next) {
        evict_file_pages(&file->bytes, 0, file->bytes.size);
    }
}

cJSON *file_json(Bundle *bundle, const char *name, qsample_error *error) {
    const MappedFile *bytes = file_bytes(bundle, name, error);
    return bytes ? parse(bundle, name, bytes, error) : NULL;
}
