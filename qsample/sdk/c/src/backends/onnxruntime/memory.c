#include "memory.h"

#include <string.h>

#include "kernels/system/system.h"

typedef struct {
    const OrtMemoryInfo *where;
    char *start;
} Side;

static size_t in_words(size_t size) { return (size + WORD - 1) / WORD * WORD; }
static Side host_side(const Memory *memory, const Buffer *buffer) { return (Side){memory->host, buffer->host}; }

static Side working_side(const Memory *memory, const Buffer *buffer) {
    return memory->device ? (Side){memory->device->Info(memory->device), buffer->device} : host_side(memory, buffer);
}

/* With handles, this moves everything from the buffer's start to the word in which the part ends. */
static OrtStatus *transfer(const Memory *memory, Side target, Side source, size_t offset, size_t size) {
    if (memory->has_handles) size = in_words(offset + size), offset = 0;
    int64_t length = (int64_t)size;
    ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;
    OrtValue *to = NULL, *from = NULL;
    OrtStatus *status =
        api()->CreateTensorWithDataAsOrtValue(target.where, target.start + offset, size, &length, 1, type, &to)
            ?: api()->CreateTensorWithDataAsOrtValue(source.where, source.start + offset, size, &length, 1, type, &from)
            ?: api()->CopyTensors(memory->environment, (const OrtValue *[]){from}, &to, NULL, 1);
    api()->ReleaseValue(to);
    api()->ReleaseValue(from);
    return status;
}

static OrtStatus *upload(const Memory *memory, Buffer *buffer, size_t offset, size_t size) {
    if (!memory->device) return NULL;
    return transfer(memory, working_side(memory, buffer), host_side(memory, buffer), offset, size);
}

OrtStatus *fetch_bytes(const Memory *memory, Buffer *buffer, size_t size) {
    return memory->device ? transfer(memory, host_side(memory, buffer), working_side(memory, buffer), 0, size) : NULL;
}

bool open_buffer(const Memory *memory, Buffer *buffer, size_t size, qsample_error *error) {
    buffer->size = in_words(size);
    buffer->host = size < MOST_BYTES ? reserve_addresses(buffer->size) : NULL;
    if (!buffer->host || !commit_memory(buffer->host, buffer->size, false)) {
        return refuse(error, QSAMPLE_OUT_OF_MEMORY, "there is no room for the graph's tensors. Use fewer slots, or "
                      "export with a smaller --max-context.");
    }
    if (!memory->device) return true;
    OrtStatus *status = api()->AllocatorAlloc(memory->device, buffer->size, (void **)&buffer->device);
    if (!status && !buffer->device) status = api()->CreateStatus(ORT_FAIL, "out of memory");
    return succeeded(status ?: upload(memory, buffer, 0, buffer->size), QSAMPLE_OUT_OF_MEMORY,
                     "make room on the GPU for this many slots", error);
}

void close_buffer(const Memory *memory, Buffer *buffer) {
    if (buffer->host) release_addresses(buffer->host, buffer->size);
    if (buffer->device) api()->ReleaseStatus(api()->AllocatorFree(memory->device, buffer->device));
}

OrtStatus *view_buffer(const Memory *memory, const Buffer *buffer, size_t offset, ONNXTensorElementDataType type,
                       const int64_t *shape, int rank, OrtValue **view) {
    Side side = working_side(memory, buffer);
    return api()->CreateTensorWithDataAsOrtValue(side.where, side.start + offset, buffer->size - offset, shape, rank,
                                                 type, view);
}

void put_bytes(Buffer *buffer, size_t offset, const void *bytes, size_t size) {
    if (!memcmp(buffer->host + offset, bytes, size)) return;
    memcpy(buffer->host + offset, bytes, size);
    if (buffer->unsent < offset + size) buffer->unsent = offset + size;
}

OrtStatus *send_changes(const Memory *memory, Buffer *buffer) {
    OrtStatus *status = buffer->unsent ? upload(memory, buffer, 0, buffer->unsent) : NULL;
    if (!status) buffer->unsent = 0;
    return status;
}

OrtStatus *copy_bytes(const Memory *memory, Buffer *target, const Buffer *source, size_t offset, size_t size) {
    if (memory->device) {
        return transfer(memory, working_side(memory, target), working_side(memory, source), offset, size);
    }
    memcpy(target->host + offset, source->host + offset, size);
    return NULL;
}

OrtStatus *begin_replacing(const Memory *memory, Buffer *buffer, size_t offset, size_t size) {
    bool moves_more = memory->has_handles && (offset || size % WORD);
    return moves_more ? fetch_bytes(memory, buffer, offset + size) : NULL;
}

OrtStatus *finish_replacing(const Memory *memory, Buffer *buffer, size_t offset, size_t size) {
    return upload(memory, buffer, offset, size);
}

OrtStatus *zero_bytes(const Memory *memory, Buffer *buffer, size_t offset, size_t size) {
    static const char ZEROS[512];
    OrtStatus *status = begin_replacing(memory, buffer, offset, size);
    for (size_t at = offset, end = offset + size, length; !status && at < end; at += length) {
        length = end - at < sizeof ZEROS ? end - at : sizeof ZEROS;
        if (memcmp(buffer->host + at, ZEROS, length)) memset(buffer->host + at, 0, length);
    }
    return status ?: finish_replacing(memory, buffer, offset, size);
}
