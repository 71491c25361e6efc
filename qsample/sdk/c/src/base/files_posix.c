#include "files.h"

#ifndef _WIN32
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

const char *map_file(const char *path, MappedFile *file) {
    *file = (MappedFile){0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return strerror(errno);
    struct stat status;
    const char *reason = fstat(descriptor, &status) || !S_ISREG(status.st_mode) ? "It is not a file" : NULL;
    if (!reason && status.st_size) {
        void *data = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
        if (data == MAP_FAILED) reason = strerror(errno);
        else *file = (MappedFile){data, (size_t)status.st_size};
    }
    close(descriptor);
    return reason;
}

void unmap_file(MappedFile *file) {
    if (file->data) munmap((void *)file->data, file->size);
    *file = (MappedFile){0};
}

void evict_file_pages(const MappedFile *file, size_t offset, size_t size) {
    size_t before = offset % (size_t)sysconf(_SC_PAGESIZE);
    if (size) madvise((char *)file->data + offset - before, size + before, MADV_DONTNEED);
}

bool random_bytes(void *bytes, size_t count) {
#if defined(__APPLE__) || defined(__ANDROID__) /* iOS has no getentropy, and nor has Android before version 9 */
    arc4random_buf(bytes, count);
    return true;
#else
    return !getentropy(bytes, count);
#endif
}
#endif
