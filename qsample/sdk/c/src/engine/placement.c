/* Choose a request's slot, so that a chat's next turn finds its cache, and another chat does not destroy that. */
#include "request.h"

enum {
    END_OF_A_PROMPT = 4, /* tokens, which a template may write differently once the reply is there */
    WORTH_COPYING = 16   /* tokens */
};

/* A slot, and how many of a prompt's tokens its cache can give. */
typedef struct {
    int32_t slot;
    size_t count;
} Match;

/* The prompt's last token is always fed, for its logits. */
static Match match(const qsample_model *model, int32_t index, const Ids *prompt) {
    const Slot *slot = &model->slots[index];
    size_t count = 0, most = slot->tokens.length < prompt->length ? slot->tokens.length : prompt->length - 1;
    while (count < most && slot->tokens.data[count] == prompt->data[count]) count++;
    return (Match){index, slot->reach - count <= (size_t)model->backend->max_rewind ? count : 0};
}

/* Whether a free slot's cache may be cut back to a match: it is the same chat's, or else that loses less than it gains
 * and there is no way to copy it. */
static bool may_take_over(const qsample_model *model, Match found) {
    const Slot *slot = &model->slots[found.slot];
    return found.count + END_OF_A_PROMPT >= slot->prompt_length ||
           (!model->backend->copy && 2 * found.count >= slot->tokens.length);
}

/* Returns the slot to go on from, which is `target` unless a prefix is to be copied there. */
static Match choose_slot(const qsample_model *model, const Ids *prompt, int32_t *target) {
    Match continued = {0}, longest = {0}, oldest = {.slot = -1}; /* a slot that has never been used is the oldest */
    for (int32_t at = 0; at < model->backend->slots; at++) {
        Match found = match(model, at, prompt);
        if (found.count > longest.count) longest = found;
        if (model->slots[at].request) continue;
        if (found.count > continued.count && may_take_over(model, found)) continued = found;
        if (oldest.slot < 0 || model->slots[at].used_at < model->slots[oldest.slot].used_at) oldest = found;
    }
    bool can_copy = model->backend->copy;
    if (can_copy && longest.count >= continued.count + WORTH_COPYING) continued.count = 0;
    Match own = continued.count ? continued : oldest;
    *target = own.slot;
    return can_copy && longest.count >= own.count + WORTH_COPYING ? longest : own;
}

void forget_cache(Slot *slot, bool has_failed) {
    slot->reach = slot->tokens.length = slot->used_at = 0;
    slot->has_failed = has_failed;
}

static bool fill_slot(qsample_model *model, int32_t index, Match source, const Ids *prompt, qsample_error *error) {
    Backend *backend = model->backend;
    Slot *slot = &model->slots[index];
    if (source.slot != index || !source.count) {
        if (!backend->clear(backend, index, slot->has_failed, error)) return false;
        forget_cache(slot, false);
    }
    if (!source.count) return true;
    if (source.slot != index && !backend->copy(backend, source.slot, index, (int32_t)source.count, error)) return false;
    slot->reach = model->slots[source.slot].reach;
    slot->tokens.length = 0;
    add_ids(&slot->tokens, prompt->data, source.count);
    if (!slot->tokens.length) return out_of_memory(error);
    return backend->rewind(backend, index, (History){slot->tokens.data, (int32_t)source.count}, error);
}

bool place_request(qsample_model *model, qsample_request *request, qsample_error *error) {
    Match source = choose_slot(model, &request->tokens, &request->slot);
    Slot *slot = &model->slots[request->slot];
    slot->request = request;
    slot->prompt_length = request->prompt_length;
    request->reused = source.count;
    if (fill_slot(model, request->slot, source, &request->tokens, error)) return true;
    forget_cache(slot, true);
    return false;
}
