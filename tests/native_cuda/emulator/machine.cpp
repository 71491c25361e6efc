// An emulated GPU, as a process of its own under the address sanitizer. It takes commands on its standard input.
//
// A thread is a fiber. Blocks run one at a time in a random order, and the next thread to go on is drawn at random.
// New memory is NaN. It is a fault if the first block ends without `wait_for_inputs`, if a thread waits for one that
// never comes, or if a block, where it is drawn for that check, touches before its wait any memory that the host has
// never uploaded to.
#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <map>
#include <vector>

#include "threads.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 17;

struct Fiber { void *place[5]; bool has_waited; };
struct Waiting { int count, threads[MOST_THREADS]; };
struct Lanes { int count, round, threads[32]; Posted posted[2][32]; };
struct Allocation { size_t bytes; bool is_uploaded; };

Fiber fibers[MOST_THREADS], scheduler;
Waiting ready, at_barrier, before_inputs;
Lanes lanes[MOST_THREADS / 32][32];  // by warp, and by the middle of a mask
int made, alive;
bool checks_overlap;
uint64_t seed, arguments[512];
void (*kernel)(const void *);
std::vector<void **> shared;
std::map<char *, Allocation> allocations;

unsigned random_below(unsigned count) {
    seed = seed * 6364136223846793005u + 1442695040888963407u;
    return (seed >> 32) * count >> 32;
}

void hide_what_kernels_write(bool hides) {
    for (auto &[start, each] : allocations) {
        if (!each.is_uploaded) (hides ? __asan_poison_memory_region : __asan_unpoison_memory_region)(start, each.bytes);
    }
}

void release(int &count, const int *threads) {
    for (; count; count--) ready.threads[ready.count++] = threads[count - 1];
}

[[noreturn]] __attribute__((noinline)) void jump_to(Fiber &fiber) { __builtin_longjmp(fiber.place, 1); }

__attribute__((noinline)) void give_way(Fiber &own) {
    if (__builtin_setjmp(own.place)) return;
    if (alive && at_barrier.count == alive) release(at_barrier.count, at_barrier.threads);
    if (!ready.count) jump_to(scheduler);
    int &drawn = ready.threads[random_below(ready.count)];
    threadIdx.x = drawn, drawn = ready.threads[--ready.count];
    jump_to(fibers[threadIdx.x]);
}

void live() {
    for (Fiber &own = fibers[made++];; alive--) {
        give_way(own);
        own.has_waited = false;
        kernel(arguments);
        if (!own.has_waited && !blockIdx.x && !blockIdx.y) fault("the first block ended without waiting for the kernel before");
    }
}

__attribute__((noinline)) void add_fiber() {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = malloc(STACK_BYTES), context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, live, 0);
    if (!__builtin_setjmp(scheduler.place)) setcontext(&context);
}

void run_block() {
    alive = ready.count = blockDim.x;
    for (int thread = 0; thread < alive; thread++) ready.threads[thread] = thread;
    if (checks_overlap) hide_what_kernels_write(true);
    give_way(scheduler);
    if (checks_overlap) {
        hide_what_kernels_write(checks_overlap = false);
        release(before_inputs.count, before_inputs.threads);
        give_way(scheduler);
    }
    if (alive) fault("some threads wait for others that never come");
    for (void **place : shared) free(*place), *place = nullptr;
    shared.clear();
}

void launch() {
    while (made < (int)blockDim.x) add_fiber();
    std::vector<unsigned> order(gridDim.x * gridDim.y);
    for (unsigned at = 0; at < order.size(); at++) order[at] = at, std::swap(order[at], order[random_below(at + 1)]);
    unsigned checked = random_below(16 * order.size());
    for (unsigned block : order) {
        blockIdx = {block % gridDim.x, block / gridDim.x}, checks_overlap = block == checked;
        run_block();
    }
}

void receive(void *to, size_t bytes) {
    if (fread(to, 1, bytes, stdin) != bytes) exit(0);
}

void answer(const void *from, size_t bytes) { fwrite(from, 1, bytes, stdout), fflush(stdout); }

}  // namespace

void fault(const char *what) {
    Dl_info found = {};
    dladdr((void *)kernel, &found);
    fprintf(stderr, "%s, in block (%u, %u) of %s\n", what, blockIdx.x, blockIdx.y, found.dli_sname);
    _Exit(1);
}

void meet_block() {
    at_barrier.threads[at_barrier.count++] = threadIdx.x;
    give_way(fibers[threadIdx.x]);
}

const Posted *meet_lanes(unsigned mask, const Posted &own) {
    int lane = threadIdx.x % 32, count = __builtin_popcount(mask);
    if (!(mask >> lane & 1)) fault("a lane is not in its own mask");
    Lanes &group = lanes[threadIdx.x / 32][__builtin_ctz(mask) + count / 2];
    Posted *posted = group.posted[group.round];
    posted[lane] = own, group.threads[group.count++] = threadIdx.x;
    if (group.count == count) group.round ^= 1, release(group.count, group.threads);
    give_way(fibers[threadIdx.x]);
    return posted;
}

void wait_for_inputs() {
    fibers[threadIdx.x].has_waited = true;
    if (!checks_overlap) return;
    before_inputs.threads[before_inputs.count++] = threadIdx.x;
    give_way(fibers[threadIdx.x]);
}

// A real one cannot fault, but it should not stray either.
void prefetch(const void *global) {
    if (!checks_overlap && __asan_address_is_poisoned(global)) fault("a prefetch is out of bounds");
}

void *shared_memory(void **place, size_t bytes) {
    if (!*place) *place = memset(malloc(bytes), 0xff, bytes), shared.push_back(place);
    return *place;
}

// The layout is that of "Matrix Fragments for mma.m16n8k32" in the PTX manual.
void tensor_core(int (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    const Posted *all = meet_lanes(~0u, {{a[0], a[1], a[2], a[3], b[0], b[1]}});
    int lane = threadIdx.x % 32;
    for (int at = 0; at < 4; at++) {
        int row = lane / 4 + at / 2 * 8, column = lane % 4 * 2 + at % 2, sum = 0;
#pragma GCC unroll 32
        for (int k = 0; k < 32; k++) {
            const int8_t *of_a = (const int8_t *)&all[row % 8 * 4 + k % 16 / 4].words[k / 16 * 2 + row / 8];
            const int8_t *of_b = (const int8_t *)&all[column * 4 + k % 16 / 4].words[4 + k / 16];
            sum += of_a[k % 4] * of_b[k % 4];
        }
        c[at] += sum;
    }
}

int main(int, char **words) {
    enum { ALLOCATE, FREE, WRITE, READ, FILL, COPY, FIND, LAUNCH };
    struct { uint64_t kind; char *address; uint64_t bytes, x, y, threads; } command;
    for (seed = atoll(words[1]);;) {
        receive(&command, sizeof command);
        auto [kind, address, bytes, x, y, threads] = command;
        if (kind == ALLOCATE) {
            if (posix_memalign((void **)&address, 256, bytes)) fault("the host is out of memory");
            allocations[(char *)memset(address, 0xff, bytes)] = {bytes, false};
            answer(&address, sizeof address);
        } else if (kind == FREE) {
            allocations.erase(address), free(address);
        } else if (kind == WRITE) {
            receive(address, bytes), (--allocations.upper_bound(address))->second.is_uploaded = true;
        } else if (kind == READ) {
            if (bytes) answer(address, bytes);
            answer("", 1);
        } else if (kind == FILL) {
            memset(address, (int)x, bytes);
        } else if (kind == COPY) {
            memcpy(address, (void *)x, bytes);
        } else if (kind == FIND) {  // a library's path, and then a kernel's name
            std::vector<char> text(bytes);
            receive(text.data(), bytes);
            void *library = dlopen(text.data(), RTLD_NOW), *found = library ? dlsym(library, text.data() + x) : nullptr;
            if (!found) fault(dlerror());
            answer(&found, sizeof found);
        } else {
            receive(arguments, bytes);
            kernel = (void (*)(const void *))address, gridDim = {(unsigned)x, (unsigned)y}, blockDim.x = threads;
            launch();
        }
    }
}
