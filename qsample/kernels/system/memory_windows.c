#include "system.h"

#ifdef _WIN32
#include <malloc.h>
#include <windows.h>

#include "pages.h"

enum { PAGE_BYTES = 4096 }; /* on x86-64 and on arm64 */

void *allocate_aligned(size_t alignment, size_t bytes) { return _aligned_malloc(bytes, alignment); }
void free_aligned(void *memory) { _aligned_free(memory); }

/* Huge pages need a privilege that users do not have. */
void *map_zeros(size_t bytes) { return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }
void *reserve_addresses(size_t bytes) { return VirtualAlloc(NULL, bytes, MEM_RESERVE, PAGE_READWRITE); }

void release_addresses(void *start, size_t bytes) {
    (void)bytes;
    VirtualFree(start, 0, MEM_RELEASE);
}

bool commit_memory(void *start, size_t bytes, bool will_fill) {
    (void)will_fill;
    return !bytes || VirtualAlloc(start, bytes, MEM_COMMIT, PAGE_READWRITE);
}

void discard_memory(void *start, size_t bytes) {
    WholePages pages = whole_pages(start, bytes, PAGE_BYTES);
    if (pages.bytes) VirtualFree(pages.start, pages.bytes, MEM_DECOMMIT);
}

bool can_evict(const void *start, size_t bytes) {
    MEMORY_BASIC_INFORMATION region;
    return VirtualQuery(start, &region, sizeof region) && region.Type == MEM_MAPPED &&
           (const char *)start + bytes <= (const char *)region.BaseAddress + region.RegionSize;
}

/* To unlock pages that are not locked takes them out of the working set. */
void evict_memory(const void *start, size_t bytes) {
    WholePages pages = whole_pages(start, bytes, PAGE_BYTES);
    if (pages.bytes) VirtualUnlock(pages.start, pages.bytes);
}
#endif
