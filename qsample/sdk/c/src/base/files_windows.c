#include "files.h"

#ifdef _WIN32
#include <stdlib.h>
#include <wchar.h>
#include <windows.h>
/* This needs windows.h. */
#include <bcrypt.h>

static wchar_t *widened(const char *text) {
    int count = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, text, -1, NULL, 0);
    wchar_t *wide = count ? calloc((size_t)count, sizeof *wide) : NULL;
    if (wide) MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, text, -1, wide, count);
    return wide;
}

static wchar_t *absolute(const wchar_t *path) {
    DWORD count = GetFullPathNameW(path, 0, NULL, NULL);
    wchar_t *full = count ? calloc(count, sizeof *full) : NULL;
    if (full) GetFullPathNameW(path, count, full, NULL);
    return full;
}

/* A path longer than MAX_PATH must be absolute, and begin with a prefix that says so. */
wchar_t *wide_path(const char *path) {
    wchar_t *given = widened(path), *full = given ? absolute(given) : NULL;
    free(given);
    if (!full || wcslen(full) < MAX_PATH || !wcsncmp(full, L"\\\\?\\", 4)) return full;
    bool is_remote = full[0] == L'\\';
    const wchar_t *prefix = is_remote ? L"\\\\?\\UNC" : L"\\\\?\\";
    wchar_t *extended = calloc(wcslen(prefix) + wcslen(full) + 1, sizeof *extended);
    if (extended) wcscat(wcscpy(extended, prefix), full + is_remote);
    free(full);
    return extended;
}

static const char *last_failure(void) {
    switch (GetLastError()) {
    case ERROR_FILE_NOT_FOUND:
    case ERROR_PATH_NOT_FOUND: return "No such file or directory";
    case ERROR_ACCESS_DENIED: return "Permission denied";
    case ERROR_SHARING_VIOLATION: return "Another program is writing it";
    case ERROR_NOT_ENOUGH_MEMORY: return "Cannot allocate memory";
    default: return "Windows cannot open it";
    }
}

static const char *map_opened(HANDLE handle, MappedFile *file) {
    LARGE_INTEGER size;
    if (GetFileType(handle) != FILE_TYPE_DISK || !GetFileSizeEx(handle, &size)) return "It is not a file";
    if (!size.QuadPart) return NULL;
    HANDLE mapping = CreateFileMappingW(handle, NULL, PAGE_READONLY, 0, 0, NULL);
    if (!mapping) return last_failure();
    const char *data = MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0), *reason = data ? NULL : last_failure();
    if (data) *file = (MappedFile){data, (size_t)size.QuadPart};
    CloseHandle(mapping);
    return reason;
}

const char *map_file(const char *path, MappedFile *file) {
    *file = (MappedFile){0};
    wchar_t *wide = wide_path(path);
    if (!wide) return "The path is empty, or is not UTF-8";
    HANDLE handle = CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING, 0, NULL);
    const char *reason = handle == INVALID_HANDLE_VALUE ? last_failure() : map_opened(handle, file);
    if (handle != INVALID_HANDLE_VALUE) CloseHandle(handle);
    free(wide);
    return reason;
}

void unmap_file(MappedFile *file) {
    if (file->data) UnmapViewOfFile(file->data);
    *file = (MappedFile){0};
}

/* To unlock pages that are not locked takes them out of the working set. */
void evict_file_pages(const MappedFile *file, size_t offset, size_t size) {
    if (size) VirtualUnlock((char *)file->data + offset, size);
}

bool random_bytes(void *bytes, size_t count) {
    return BCRYPT_SUCCESS(BCryptGenRandom(NULL, bytes, (ULONG)count, BCRYPT_USE_SYSTEM_PREFERRED_RNG));
}
#endif
