/* Checks what kernels/system and base/files promise, and prints the counts of threads. It takes a file of ones. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/files.h"
#include "kernels/system/system.h"

#define CHECK(claim) ((claim) ? (void)0 : (fprintf(stderr, "false: %s\n", #claim), exit(1)))
enum { PART = 1 << 20, ROUNDS = 2000 };

static void check_addresses(void) {
    size_t bytes = (size_t)1 << 36, at = bytes / 2 + 100;
    char *start = reserve_addresses(bytes);
    CHECK(start && commit_memory(start + at, PART, false) && !start[at] && !start[at + PART - 1]);
    memset(start + at, 7, PART);
    CHECK(commit_memory(start + at, PART, true) && start[at + PART / 2] == 7);
    CHECK(!can_evict(start + at, PART));
    discard_memory(start + at, PART);
    CHECK(start[at] == 7 && start[at + PART - 1] == 7); /* their pages are partly another's */
    CHECK(commit_memory(start + at, PART, false) && !start[at + PART / 2]);
    release_addresses(start, bytes);
    CHECK(!reserve_addresses(SIZE_MAX / 2) && !map_zeros(SIZE_MAX / 2));
}

static void check_file(const char *path) {
    MappedFile file;
    CHECK(map_file("missing", &file) && map_file(".", &file));
    CHECK(!map_file(path, &file) && can_evict(file.data, file.size));
    evict_memory(file.data, file.size);
    evict_file_pages(&file, 1, file.size - 1);
    CHECK(file.data[0] == 1 && file.data[file.size / 2] == 1 && file.data[file.size - 1] == 1);
    unmap_file(&file);
}

static Lock lock = UNLOCKED;
static Condition turned;
static int turn;

static void take_turns(void *is_second) {
    take_lock(&lock);
    for (int round = 0; round < ROUNDS; round++, turn++, wake_all(&turned)) {
        while (turn % 2 != !!is_second) await_condition(&turned, &lock);
    }
    leave_lock(&lock);
}

int main(int count, char **arguments) {
    CHECK(count == 2);
    int64_t began = clock_nanoseconds();
    check_addresses();
    check_file(arguments[1]);

    Thread second = {.run = take_turns, .argument = &second};
    open_condition(&turned);
    CHECK(start_thread(&second, PART));
    take_turns(NULL);
    join_thread(&second);
    CHECK(turn == 2 * ROUNDS && clock_nanoseconds() > began);

    uint64_t one = 0, other = 0;
    CHECK(random_bytes(&one, sizeof one) && random_bytes(&other, sizeof other) && one != other);
    printf("%d %d\n", default_threads(), allowed_threads());
}
