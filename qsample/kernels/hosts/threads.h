/* The threads of a program. After a task they spin for a while, since the next step usually follows, and then sleep. */
#pragma once

#include "../node.h"

typedef struct Threads Threads;

/* `count` includes the calling thread. The others start with the first task. */
EXPORTED Threads *qsample_open_threads(int count, int spin_microseconds);
EXPORTED void qsample_close_threads(Threads *threads);

/* Call `task` on this thread, and on as many as `count` - 1 others as come before this one is done. */
void share_task(Threads *, Task *task, int count, void *argument);
