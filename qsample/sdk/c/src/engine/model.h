/* An open bundle: its back end, its text, its slots and its requests. */
#pragma once

#include "backends/backend.h"
#include "kernels/system/system.h"
#include "text/chat.h"

typedef struct {
    qsample_request *request; /* or NULL */
    Ids tokens;               /* those that its cache holds. They outlast a request, for the next to begin with */
    size_t reach;             /* the most positions that have been written since the cache was cleared */
    size_t prompt_length;     /* of its latest request */
    uint64_t used_at;
    bool has_failed;
} Slot;

struct qsample_model {
    /* These never change once the model is open. */
    Bundle bundle;
    Tokenizer *tokenizer; /* or NULL, with the reason in `without_text` */
    Chat *chat;           /* or NULL, with the reason in `without_chat` */
    qsample_error without_text, without_chat;

    /* The lock is for all that follows, and for the requests. One thread at a time runs a step, and leaves the lock
     * meanwhile. No other then uses the back end, the chunks or the draws. */
    Lock lock;
    Condition changed;
    bool is_stepping;
    qsample_request *requests, *newest; /* all that have not been released, oldest first */
    Slot *slots;
    uint64_t steps;
    Backend *backend;
    Chunk *chunks;
    Draw *draws;
};

bool run_self_test(Backend *backend, Bundle *bundle, qsample_error *error);
/* Give slots to waiting requests, run one step, and record its tokens. The caller holds the lock. */
void run_step(qsample_model *model);
/* Give a request a free slot, of which there must be one, with as much of its prompt in the cache as can be had. */
bool place_request(qsample_model *model, qsample_request *request, qsample_error *error);
void forget_cache(Slot *slot, bool has_failed);

/* How a public function ends: copy what went wrong to the caller, and return its code. */
static inline qsample_code report(const qsample_error *own, qsample_error *error) {
    if (error) *error = *own;
    return own->code;
}
