#include "system.h"

#ifndef _WIN32
#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

void open_lock(Lock *lock) { pthread_mutex_init(lock, NULL); }
void close_lock(Lock *lock) { pthread_mutex_destroy(lock); }
void take_lock(Lock *lock) { pthread_mutex_lock(lock); }
void leave_lock(Lock *lock) { pthread_mutex_unlock(lock); }
void open_condition(Condition *condition) { pthread_cond_init(condition, NULL); }
void close_condition(Condition *condition) { pthread_cond_destroy(condition); }
void await_condition(Condition *condition, Lock *lock) { pthread_cond_wait(condition, lock); }
void wake_all(Condition *condition) { pthread_cond_broadcast(condition); }

static void *run_thread(void *argument) {
    Thread *thread = argument;
    thread->run(thread->argument);
    return NULL;
}

bool start_thread(Thread *thread, size_t stack_bytes) {
    sigset_t all, before;
    pthread_attr_t attributes;
    sigfillset(&all);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, stack_bytes);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool has_started = !pthread_create(&thread->handle, &attributes, run_thread, thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return has_started;
}

void join_thread(Thread *thread) { pthread_join(thread->handle, NULL); }
void yield_core(void) { sched_yield(); }
int64_t process_number(void) { return getpid(); }

int64_t clock_nanoseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * (int64_t)1000000000 + time.tv_nsec;
}
#endif
