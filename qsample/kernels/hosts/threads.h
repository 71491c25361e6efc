/* The threads of a program. After a task they spin for a while, since the next step usually follows, and then sleep. */
#pragma once

#include "../node.h"

typedef struct Threads Threads;

/* Call `task` on this thread, and on as many as `count` - 1 others as come before this one is done. */
void share_task(Threads *, Task *task, int count, void *argument);
