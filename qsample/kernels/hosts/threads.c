#include "threads.h"

#include <stdalign.h>
#include <stdlib.h>

#include "../team.h"

enum { SPINS_A_CHECK = 64, STACK_BYTES = 1 << 21 };

struct Threads {
    int wanted, started; /* helpers, beside the calling thread */
    int64_t spin_nanoseconds;
    int64_t process; /* a forked child has none of the helpers, and starts its own */
    Thread *helpers;
    Lock lock;
    Condition wake;
    bool is_closing;

    Task *task;
    void *argument;
    alignas(LINE) atomic_int places; /* how many more helpers may join the task */
    atomic_int sleeping;
    alignas(LINE) atomic_int finished;
};

/* False if the threads are closing. */
static bool await_task(Threads *threads) {
    for (int64_t until = clock_nanoseconds() + threads->spin_nanoseconds; clock_nanoseconds() < until;) {
        for (int spin = 0; spin < SPINS_A_CHECK; spin++, relax()) {
            if (atomic_load(&threads->places)) return true;
        }
    }
    take_lock(&threads->lock);
    atomic_fetch_add(&threads->sleeping, 1);
    while (!atomic_load(&threads->places) && !threads->is_closing) await_condition(&threads->wake, &threads->lock);
    atomic_fetch_sub(&threads->sleeping, 1);
    bool is_open = !threads->is_closing;
    leave_lock(&threads->lock);
    return is_open;
}

static void help(void *argument) {
    Threads *threads = argument;
    while (await_task(threads)) {
        int place = atomic_load(&threads->places);
        if (!place || !atomic_compare_exchange_strong(&threads->places, &place, place - 1)) continue;
        threads->task(threads->argument, place);
        atomic_fetch_add(&threads->finished, 1);
    }
}

/* If the system refuses a thread, the others do its work. */
static void start_helpers(Threads *threads) {
    threads->process = process_number();
    threads->started = 0;
    atomic_store(&threads->sleeping, 0);
    open_lock(&threads->lock);
    open_condition(&threads->wake);
    for (; threads->started < threads->wanted; threads->started++) {
        Thread *helper = &threads->helpers[threads->started];
        *helper = (Thread){.run = help, .argument = threads};
        if (!start_thread(helper, STACK_BYTES)) break;
    }
}

void share_task(Threads *threads, Task *task, int count, void *argument) {
    if (threads->process != process_number()) start_helpers(threads);
    int offered = MIN(count - 1, threads->started);
    threads->task = task;
    threads->argument = argument;
    atomic_store(&threads->finished, 0);
    atomic_store(&threads->places, offered);
    if (offered && atomic_load(&threads->sleeping)) {
        take_lock(&threads->lock);
        wake_all(&threads->wake);
        leave_lock(&threads->lock);
    }
    task(argument, 0);
    int joined = offered - atomic_exchange(&threads->places, 0);
    for (int64_t spins = 0; atomic_load(&threads->finished) < joined; spins++) keep_waiting(spins);
}

EXPORTED Threads *qsample_open_threads(int count, int spin_microseconds) {
    Threads *threads = allocate_aligned(LINE, sizeof *threads);
    Thread *helpers = calloc(count, sizeof *helpers);
    if (!threads || !helpers) {
        free_aligned(threads);
        free(helpers);
        return NULL;
    }
    *threads =
        (Threads){.wanted = count - 1, .spin_nanoseconds = spin_microseconds * (int64_t)1000, .helpers = helpers};
    return threads;
}

EXPORTED void qsample_close_threads(Threads *threads) {
    if (threads->process == process_number()) {
        take_lock(&threads->lock);
        threads->is_closing = true;
        wake_all(&threads->wake);
        leave_lock(&threads->lock);
        for (int index = 0; index < threads->started; index++) join_thread(&threads->helpers[index]);
        close_condition(&threads->wake);
        close_lock(&threads->lock);
    }
    free(threads->helpers);
    free_aligned(threads);
}
