/* What the kernels and the C library need of the operating system: locks, memory and the count of cores. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

typedef pthread_mutex_t Lock;
typedef pthread_cond_t Condition;

static inline void open_lock(Lock *lock) { pthread_mutex_init(lock, NULL); }
static inline void close_lock(Lock *lock) { pthread_mutex_destroy(lock); }
static inline void take_lock(Lock *lock) { pthread_mutex_lock(lock); }
static inline void leave_lock(Lock *lock) { pthread_mutex_unlock(lock); }
static inline void open_condition(Condition *condition) { pthread_cond_init(condition, NULL); }
static inline void close_condition(Condition *condition) { pthread_cond_destroy(condition); }
static inline void await_condition(Condition *condition, Lock *lock) { pthread_cond_wait(condition, lock); }
static inline void wake_all(Condition *condition) { pthread_cond_broadcast(condition); }

/* Addresses with no memory behind them, or NULL. A part must be committed before it is used. */
void *reserve_addresses(size_t bytes);
void release_addresses(void *start, size_t bytes);
/* Make any part of reserved addresses usable. It begins as zeros, and committing it again changes nothing.
 * With `will_fill`, all of it is about to be written, so the system may as well use huge pages. */
bool commit_memory(void *start, size_t bytes, bool will_fill);
/* Give back the system's pages that lie wholly within a part. Its contents are lost, and it must be committed again. */
void discard_memory(void *start, size_t bytes);

/* How many threads a model should run on, if nobody says: the physical cores that this process may use. */
int default_threads(void);
/* How many threads this process can run at once. */
int allowed_threads(void);
