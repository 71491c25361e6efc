#include "threads.h"

#include <pthread.h>
#include <signal.h>
#include <stdalign.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "../team.h"

enum { SPINS_A_CHECK = 64, STACK_BYTES = 1 << 21 };

struct Threads {
    int wanted, started; /* helpers, beside the calling thread */
    int64_t spin_nanoseconds;
    pid_t process; /* a forked child has none of the helpers, and starts its own */
    pthread_t *helpers;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    bool is_closing;

    Task *task;
    void *argument;
    alignas(LINE) atomic_int places; /* how many more helpers may join the task */
    atomic_int sleeping;
    alignas(LINE) atomic_int finished;
};

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * (int64_t)1000000000 + time.tv_nsec;
}

/* False if the threads are closing. */
static bool await_task(Threads *threads) {
    for (int64_t until = now() + threads->spin_nanoseconds; now() < until;) {
        for (int spin = 0; spin < SPINS_A_CHECK; spin++, relax()) {
            if (atomic_load(&threads->places)) return true;
        }
    }
    pthread_mutex_lock(&threads->lock);
    atomic_fetch_add(&threads->sleeping, 1);
    while (!atomic_load(&threads->places) && !threads->is_closing) pthread_cond_wait(&threads->wake, &threads->lock);
    atomic_fetch_sub(&threads->sleeping, 1);
    bool is_open = !threads->is_closing;
    pthread_mutex_unlock(&threads->lock);
    return is_open;
}

static void *help(void *argument) {
    Threads *threads = argument;
    while (await_task(threads)) {
        int place = atomic_load(&threads->places);
        if (!place || !atomic_compare_exchange_strong(&threads->places, &place, place - 1)) continue;
        threads->task(threads->argument, place);
        atomic_fetch_add(&threads->finished, 1);
    }
    return NULL;
}

/* If the system refuses a thread, the others do its work. */
static void start_helpers(Threads *threads) {
    threads->process = getpid();
    threads->started = 0;
    atomic_store(&threads->sleeping, 0);
    pthread_mutex_init(&threads->lock, NULL);
    pthread_cond_init(&threads->wake, NULL);

    sigset_t all, before; /* signals are for the host's own threads */
    pthread_attr_t attributes;
    sigfillset(&all);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (threads->started < threads->wanted &&
           !pthread_create(&threads->helpers[threads->started], &attributes, help, threads)) {
        threads->started++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
}

void share_task(Threads *threads, Task *task, int count, void *argument) {
    if (threads->process != getpid()) start_helpers(threads);
    int offered = MIN(count - 1, threads->started);
    threads->task = task;
    threads->argument = argument;
    atomic_store(&threads->finished, 0);
    atomic_store(&threads->places, offered);
    if (offered && atomic_load(&threads->sleeping)) {
        pthread_mutex_lock(&threads->lock);
        pthread_cond_broadcast(&threads->wake);
        pthread_mutex_unlock(&threads->lock);
    }
    task(argument, 0);
    int joined = offered - atomic_exchange(&threads->places, 0);
    for (int64_t spins = 0; atomic_load(&threads->finished) < joined; spins++) keep_waiting(spins);
}

EXPORTED Threads *qsample_open_threads(int count, int spin_microseconds) {
    Threads *threads = aligned_alloc(LINE, sizeof *threads);
    pthread_t *helpers = calloc(count, sizeof *helpers);
    if (!threads || !helpers) {
        free(threads);
        free(helpers);
        return NULL;
    }
    *threads =
        (Threads){.wanted = count - 1, .spin_nanoseconds = spin_microseconds * (int64_t)1000, .helpers = helpers};
    return threads;
}

EXPORTED void qsample_close_threads(Threads *threads) {
    if (threads->process == getpid()) {
        pthread_mutex_lock(&threads->lock);
        threads->is_closing = true;
        pthread_cond_broadcast(&threads->wake);
        pthread_mutex_unlock(&threads->lock);
        for (int index = 0; index < threads->started; index++) pthread_join(threads->helpers[index], NULL);
    }
    free(threads->helpers);
    free(threads);
}
