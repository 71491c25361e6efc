#include "team.h"

#include <stdalign.h>

#include "isa/fetch.h"

enum {
    MAX_THREADS = 64,
    FETCHED_AT_ONCE = 8 * LINE,
    MOST_FETCHED = 1 << 18 /* bytes, which a core's own cache holds */
};

/* Counts up through all the phases, so that a thread that comes late cannot mistake one phase for another. */
typedef struct {
    alignas(LINE) _Atomic int64_t value;
} Counter;

/* Each phase is cut into a share for each thread. A thread that is done with its own takes from the others', so the
 * work ends however few threads come. */
typedef struct {
    const Phase *phases;
    int count, shares;
    atomic_int arrived;
    Counter done, taken[MAX_THREADS];
} Work;

void team_init(Team *team) {
    int cores = allowed_threads();
    team->cores = MAX(1, MIN(cores, MAX_THREADS));
    atomic_init(&team->came, team->cores);
}

/* The phase after those from `first` on that run item by item as one. */
static int end_of_group(const Work *work, int first) {
    const Phase *phases = work->phases;
    int end = first + 1;
    while (phases[first].by_row && end < work->count && phases[end].by_row &&
           phases[end].items == phases[first].items) {
        end++;
    }
    return end;
}

/* Do what is left of one share, and return how many items that was. `before` is the items of all earlier groups. */
static int64_t do_share(Work *work, int first, int end, int share, int64_t before) {
    int64_t items = work->phases[first].items, count = 0;
    int64_t start = divide_up(items * share, work->shares), stop = divide_up(items * (share + 1), work->shares);
    _Atomic int64_t *taken = &work->taken[share].value;
    for (int64_t seen = start < stop ? atomic_load_explicit(taken, memory_order_relaxed) : INT64_MAX;;) {
        int64_t item = MAX(seen - before, start);
        if (item >= stop) return count;
        int64_t until = item + divide_up(stop - item, 3); /* taking is slow, so only the last are taken singly */
        if (!atomic_compare_exchange_weak(taken, &seen, before + until)) continue;
        for (; item < until; item++, count++) {
            for (int phase = first; phase < end; phase++) work->phases[phase].work(work->phases[phase].job, item);
        }
        seen = before + until;
    }
}

/* The weights that a thread will read first, once its wait is over. */
typedef struct {
    int phase;
    const char *next, *end;
} Ahead;

static void look_ahead(const Work *work, int first, int share, Ahead *ahead) {
    if (ahead->phase >= first) return;
    *ahead = (Ahead){.phase = first};
    while (ahead->phase < work->count && !work->phases[ahead->phase].weights) ahead->phase++;
    if (ahead->phase == work->count) return;
    const Phase *phase = &work->phases[ahead->phase];
    int64_t start = divide_up(phase->items * share, work->shares),
            stop = divide_up(phase->items * (share + 1), work->shares);
    ahead->next = phase->weights + start * phase->item_bytes;
    ahead->end = ahead->next + MIN(MOST_FETCHED, (stop - start) * phase->item_bytes);
}

/* A step of one token is bound by memory, which would otherwise be idle while one thread does the small phases. */
static void wait_for(Work *work, int64_t total, Ahead *ahead) {
    bool is_fleeting = gains_by_bypassing();
    for (int64_t spins = 0; atomic_load_explicit(&work->done.value, memory_order_acquire) < total;) {
        if (ahead->next == ahead->end) keep_waiting(spins++);
        for (int bytes = 0; bytes < FETCHED_AT_ONCE && ahead->next < ahead->end; bytes += LINE) {
            fetch_line(ahead->next, is_fleeting);
            ahead->next += MIN(LINE, ahead->end - ahead->next);
        }
    }
}

static void join(void *argument, UNUSED size_t task) {
    Work *work = argument;
    int64_t before = 0, all = 0;
    for (int first = 0; first < work->count; first = end_of_group(work, first)) all += work->phases[first].items;
    if (atomic_load(&work->done.value) == all) return; /* a thread that has been here already */

    int own = atomic_fetch_add(&work->arrived, 1) % work->shares;
    Ahead ahead = {.phase = -1};
    bool ended_last = false; /* this thread finished the group before */
    for (int first = 0, end; first < work->count; first = end) {
        end = end_of_group(work, first);
        int64_t count = 0, items = work->phases[first].items;
        if (first && items == 1) { /* it needs no taking: whoever finished the group before goes straight on */
            for (int phase = first; ended_last && phase < end; phase++) {
                work->phases[phase].work(work->phases[phase].job, 0);
            }
            count = ended_last;
        } else {
            for (int other = 0; other < work->shares && count < items; other++) {
                count += do_share(work, first, end, (own + other) % work->shares, before);
            }
        }
        before += items;
        ended_last =
            count && atomic_fetch_add_explicit(&work->done.value, count, memory_order_acq_rel) + count == before;
        look_ahead(work, end, own, &ahead);
        if (!ended_last) wait_for(work, before, &ahead);
    }
}

bool team_run(Team *team, Node *node, const Phase *phases, int count) {
    int64_t widest = 0;
    for (int phase = 0; phase < count; phase++) widest = MAX(widest, phases[phase].items);
    if (widest <= 1) {
        for (int phase = 0; phase < count; phase++) phases[phase].work(phases[phase].job, 0);
        return true;
    }
    Work work = {.phases = phases, .count = count, .shares = atomic_load(&team->came)};
    if (!on_threads(node, join, (int)MIN(team->cores, widest), &work)) return false;
    atomic_store(&team->came, MAX(1, atomic_load(&work.arrived)));
    return true;
}
