/* The memory of a graph's tensors, which is the host's or else a GPU's. */
#pragma once

#include "api.h"

#define MOST_BYTES ((size_t)1 << 44) /* no buffer can be this large */
enum { WORD = 4 };                   /* WebGPU reads and writes no fewer bytes than this */

typedef struct {
    OrtEnv *environment;
    OrtMemoryInfo *host;
    OrtAllocator *device; /* NULL if the graphs work in the host's memory */
    bool has_handles;     /* WebGPU's buffers have no addresses, so a tensor can only start at a buffer's first byte */
} Memory;

/* It starts as zeros. Its side on the host takes memory only where it is written. */
typedef struct {
    char *host;
    char *device; /* NULL if the graphs work in the host's memory */
    size_t size;
    size_t unsent; /* how many of its first bytes hold a change that the device lacks */
} Buffer;

bool open_buffer(const Memory *memory, Buffer *buffer, size_t size, qsample_error *error);
void close_buffer(const Memory *memory, Buffer *buffer);

/* A tensor that starts `offset` bytes into a buffer, where the graphs work. */
OrtStatus *view_buffer(const Memory *memory, const Buffer *buffer, size_t offset, ONNXTensorElementDataType type,
                       const int64_t *shape, int rank, OrtValue **view);

/* Write to the host's side, and note whether that changed it. Most inputs stay the same from step to step. */
void put_bytes(Buffer *buffer, size_t offset, const void *bytes, size_t size);
/* Bring the device's side up to date after `put_bytes`. */
OrtStatus *send_changes(const Memory *memory, Buffer *buffer);
/* Bring a buffer's first bytes to the host's side. */
OrtStatus *fetch_bytes(const Memory *memory, Buffer *buffer, size_t size);
/* Copy a part of one buffer to the same place in another. With handles, it starts at 0 and grows to whole words. */
OrtStatus *copy_bytes(const Memory *memory, Buffer *target, const Buffer *source, size_t offset, size_t size);

/* To replace a part of a buffer: begin, write all of that part on the host's side, and finish. */
OrtStatus *begin_replacing(const Memory *memory, Buffer *buffer, size_t offset, size_t size);
OrtStatus *finish_replacing(const Memory *memory, Buffer *buffer, size_t offset, size_t size);
/* Zero a part of a buffer, and touch no page of the host's that was zeros already. */
OrtStatus *zero_bytes(const Memory *memory, Buffer *buffer, size_t offset, size_t size);
