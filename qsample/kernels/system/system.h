/* What the kernels and the C library need of the operating system: locks, threads, memory and the count of cores.
 *
 * It is Linux, Android, macOS or Windows. No header of Windows is included here, since their names clash with ours. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
typedef struct {
    void *state;
} Lock, Condition;
typedef void *ThreadHandle;
#define UNLOCKED {NULL}
#else
#include <pthread.h>
typedef pthread_mutex_t Lock;
typedef pthread_cond_t Condition;
typedef pthread_t ThreadHandle;
#define UNLOCKED PTHREAD_MUTEX_INITIALIZER
#endif

/* A static lock begins as UNLOCKED, and is neither opened nor closed. */
void open_lock(Lock *lock);
void close_lock(Lock *lock);
void take_lock(Lock *lock);
void leave_lock(Lock *lock);
void open_condition(Condition *condition);
void close_condition(Condition *condition);
void await_condition(Condition *condition, Lock *lock);
void wake_all(Condition *condition);

typedef struct {
    void (*run)(void *argument);
    void *argument;
    ThreadHandle handle;
} Thread;

/* Call `run` on a new thread, which gets none of the process's signals. `thread` must last until it is joined. */
bool start_thread(Thread *thread, size_t stack_bytes);
void join_thread(Thread *thread);
/* Let another thread have this core. */
void yield_core(void);
/* Never 0. A forked child has another. */
int64_t process_number(void);
/* Since some moment. It never goes back. */
int64_t clock_nanoseconds(void);

/* For `free_aligned`, or NULL. */
void *allocate_aligned(size_t alignment, size_t bytes);
void free_aligned(void *memory);

/* Zeros, in huge pages where the system has those, for `release_addresses`. NULL if there is not that much. */
void *map_zeros(size_t bytes);
/* Addresses with no memory behind them, or NULL. A part must be committed before it is used. */
void *reserve_addresses(size_t bytes);
void release_addresses(void *start, size_t bytes);
/* Make any part of reserved addresses usable. It begins as zeros, and committing it again changes nothing.
 * With `will_fill`, all of it is about to be written, so the system may as well use huge pages. */
bool commit_memory(void *start, size_t bytes, bool will_fill);
/* Give back the system's pages that lie wholly within a part. Its contents are lost, and it must be committed again. */
void discard_memory(void *start, size_t bytes);

/* Whether `evict_memory` would lose nothing of some bytes, which is so for those of a mapped file. */
bool can_evict(const void *start, size_t bytes);
/* Stop holding the pages that lie wholly within them in this process's memory. Reading them brings them back. */
void evict_memory(const void *start, size_t bytes);

/* How many threads a model should run on, if nobody says: the physical cores that this process may use. */
int default_threads(void);
/* How many threads this process can run at once. */
int allowed_threads(void);
#ifdef __aarch64__
bool has_dot_products(void);
#endif
