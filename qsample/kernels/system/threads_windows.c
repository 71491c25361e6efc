#include "system.h"

#ifdef _WIN32
#include <process.h>
#include <windows.h>

_Static_assert(sizeof(Lock) == sizeof(SRWLOCK) && sizeof(Condition) == sizeof(CONDITION_VARIABLE), "one pointer each");

void open_lock(Lock *lock) { InitializeSRWLock((SRWLOCK *)lock); }
void close_lock(Lock *lock) { (void)lock; }
void take_lock(Lock *lock) { AcquireSRWLockExclusive((SRWLOCK *)lock); }
void leave_lock(Lock *lock) { ReleaseSRWLockExclusive((SRWLOCK *)lock); }
void open_condition(Condition *condition) { InitializeConditionVariable((CONDITION_VARIABLE *)condition); }
void close_condition(Condition *condition) { (void)condition; }
void wake_all(Condition *condition) { WakeAllConditionVariable((CONDITION_VARIABLE *)condition); }

void await_condition(Condition *condition, Lock *lock) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)lock, INFINITE, 0);
}

static unsigned __stdcall run_thread(void *argument) {
    Thread *thread = argument;
    thread->run(thread->argument);
    return 0;
}

bool start_thread(Thread *thread, size_t stack_bytes) {
    unsigned flags = STACK_SIZE_PARAM_IS_A_RESERVATION;
    thread->handle = (HANDLE)_beginthreadex(NULL, (unsigned)stack_bytes, run_thread, thread, flags, NULL);
    return thread->handle;
}

void join_thread(Thread *thread) {
    WaitForSingleObject(thread->handle, INFINITE);
    CloseHandle(thread->handle);
}

void yield_core(void) { SwitchToThread(); }
int64_t process_number(void) { return GetCurrentProcessId(); }

int64_t clock_nanoseconds(void) {
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    int64_t seconds = ticks.QuadPart / frequency.QuadPart, rest = ticks.QuadPart % frequency.QuadPart;
    return seconds * 1000000000 + rest * 1000000000 / frequency.QuadPart;
}
#endif
