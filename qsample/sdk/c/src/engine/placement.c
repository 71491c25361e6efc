/* Choose a request's slot, so that a chat's next turn finds its cache, and another chat does not destroy that. */
#include "model.h"

enum { END_OF_A_PROMPT = 8 /* tokens, which a template may write differently once the reply is there */ };

/* How many of a prompt's tokens a slot can go on from. The last is always fed, for its logits. */
static size_t reusable(const Slot *slot, const Ids *prompt, int32_t max_rewind) {
    size_t count = 0, most = slot->tokens.length < prompt->length ? slot->tokens.length : prompt->length - 1;
    while (count < most && slot->tokens.data[count] == prompt->data[count]) count++;
    return slot->reach - count <= (size_t)max_rewind ? count : 0;
}

int32_t choose_slot(const qsample_model *model, const Ids *prompt, size_t *reused) {
    int32_t continued = -1, oldest = -1; /* a slot that has never been used is the oldest */
    size_t most = 0;
    for (int32_t at = 0; at < model->backend->slots; at++) {
        const Slot *slot = &model->slots[at];
        if (slot->request) continue;
        size_t count = reusable(slot, prompt, model->backend->max_rewind);
        bool continues = count + END_OF_A_PROMPT >= slot->prompt_length || 2 * count >= slot->tokens.length;
        if (continues && count > most) continued = at, most = count;
        if (oldest < 0 || slot->used_at < model->slots[oldest].used_at) oldest = at;
    }
    int32_t chosen = continued < 0 ? oldest : continued;
    *reused = reusable(&model->slots[chosen], prompt, model->backend->max_rewind);
    return chosen;
}
