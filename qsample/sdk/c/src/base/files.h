/* What the library needs of the system beside what the kernels do: files, and randomness. Paths are UTF-8. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    const char *data; /* NULL for an empty file */
    size_t size;
} MappedFile;

/* Map a regular file for reading. Returns NULL, or else the system's words for why it could not. */
const char *map_file(const char *path, MappedFile *file);
void unmap_file(MappedFile *file);
/* Stop holding a part of a mapped file in this process's memory. Reading it again brings it back. */
void evict_file_pages(const MappedFile *file, size_t offset, size_t size);

#ifdef _WIN32
/* A path as Windows takes it, however long it is, for `free`. NULL if it is not UTF-8, or memory ran out. */
wchar_t *wide_path(const char *path);
#endif

bool random_bytes(void *bytes, size_t count);
