/* short_of_memory BUNDLE STRIDE: use a bundle again and again, and each time refuse a later allocation.
 *
 * It replaces glibc's allocator, so it is for a build with no sanitizer. Each line of the output is the result's code,
 * whether the output is the right one, and how many blocks were left unfreed. */
#include <cJSON.h>
#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "use_bundle.h"

#define REPLACES __attribute__((visibility("default")))
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void *);

static long asked, refused = -1, blocks;

static bool is_refused(void) { return asked++ == refused && (errno = ENOMEM); }

static void *counted(void *block) {
    blocks += block != NULL;
    return block;
}

REPLACES void *malloc(size_t size) { return is_refused() ? NULL : counted(__libc_malloc(size)); }
REPLACES void *calloc(size_t count, size_t size) { return is_refused() ? NULL : counted(__libc_calloc(count, size)); }
REPLACES void *aligned_alloc(size_t unit, size_t size) {
    return is_refused() ? NULL : counted(__libc_memalign(unit, size));
}
REPLACES int posix_memalign(void **block, size_t unit, size_t size) { return !(*block = aligned_alloc(unit, size)); }

REPLACES void *realloc(void *block, size_t size) {
    return !block ? malloc(size) : is_refused() ? NULL : __libc_realloc(block, size);
}

REPLACES void free(void *block) {
    blocks -= block != NULL;
    __libc_free(block);
}

/* cJSON allocates for every value, so only some of its allocations count. */
static unsigned of_json;
static void *allocate_for_json(size_t size) { return ++of_json % 97 ? counted(__libc_malloc(size)) : malloc(size); }

int main(int count, char **arguments) {
    uint64_t expected, hash;
    cJSON_InitHooks(&(cJSON_Hooks){allocate_for_json, free});
    setbuf(stdout, NULL);
    if (count != 3 || use_bundle(arguments[1], &expected).code) return 1;
    for (long all = asked, at = 0; at < all; at += atoi(arguments[2])) {
        long before = blocks;
        asked = of_json = 0, refused = at;
        qsample_error error = use_bundle(arguments[1], &hash);
        refused = -1;
        printf("%d %d %ld\n", error.code, hash == expected, blocks - before);
    }
}
