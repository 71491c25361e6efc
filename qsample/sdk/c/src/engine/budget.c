#include "budget.h"

#include "base/utf8.h"

bool open_budget(Budget *budget, int64_t tokens, const Tokenizer *tokenizer, Turn turn, qsample_error *error) {
    *budget = (Budget){.tokenizer = tokenizer, .left = tokens};
    return open_thoughts(&budget->thoughts, tokenizer, turn, error);
}

void close_budget(Budget *budget) {
    close_thoughts(&budget->thoughts);
    free_bytes(&budget->begun);
}

/* Whether some bytes, which are not a whole character, could become one. */
static bool may_go_on(const Bytes *bytes) {
    if (bytes->length > 3) return false;
    for (int filler = 0x80; filler <= 0xA0; filler += 0x10) { /* every first byte takes one of these after it */
        char whole[] = {(char)filler, (char)filler, (char)filler, (char)filler};
        memcpy(whole, bytes->data, bytes->length);
        if (valid_length(whole, sizeof whole)) return true;
    }
    return false;
}

bool spend_token(Budget *budget, int32_t id) {
    Thoughts *thoughts = &budget->thoughts;
    if (!budget->tokenizer || thoughts->stage == ENDED) return true;
    budget->left -= thoughts->stage == IN_REASONING;
    char mark = mark_of(&thoughts->markers, id);
    Span token = token_bytes(budget->tokenizer, id);
    Bytes text = {0}, unread = {0}, *begun = &budget->begun;
    if (!is_special(budget->tokenizer, id)) add_bytes(begun, token.data, token.length);
    while (begun->length) {
        size_t valid = valid_length(begun->data, begun->length);
        if (!valid && !mark && may_go_on(begun)) break;
        add_bytes(&text, valid ? begun->data : "?", valid ? valid : 1);
        drop_bytes(begun, valid ? valid : 1);
    }
    if (mark) add_bytes(&text, &mark, 1);
    feed_thoughts(thoughts, &text, false, &unread, &unread);
    bool is_whole = !(text.has_failed || begun->has_failed || thoughts->held.has_failed);
    free_bytes(&text);
    free_bytes(&unread);
    return is_whole;
}

bool is_due(const Budget *budget) { return budget->tokenizer && budget->left <= 0 && *way_out(&budget->thoughts); }

/* How many bytes of `text` a token spells, from the first on; or 0 if it spells anything else. */
static size_t spelled(const Tokenizer *tokenizer, int32_t id, Span text) {
    Span token = token_bytes(tokenizer, id);
    bool fits = token.length && token.length <= text.length && !is_special(tokenizer, id);
    return fits && !memcmp(token.data, text.data, token.length) ? token.length : 0;
}

/* The first of the last `ids` that spell exactly `text`, with at most `most_skipped` before them; or -1. */
static int32_t first_of(const Tokenizer *tokenizer, const Ids *ids, size_t most_skipped, Span text) {
    for (size_t start = 0; start <= most_skipped && start < ids->length; start++) {
        size_t at = start, done = 0;
        for (size_t more; at < ids->length; at++, done += more) {
            if (!(more = spelled(tokenizer, ids->data[at], (Span){text.data + done, text.length - done}))) break;
        }
        if (at == ids->length && done == text.length) return ids->data[start];
    }
    return -1;
}

/* The token to begin `text` with in the middle of an output: the tokenizer's choice, or else the longest. */
static bool first_token(const Tokenizer *tokenizer, Span text, int32_t vocab_size, int32_t *first,
                        qsample_error *error) {
    Bytes line = {0}; /* a new line absorbs the space that some tokenizers start a text with */
    add_string(&line, "\n");
    add_bytes(&line, text.data, text.length);
    bool is_read = !line.has_failed || out_of_memory(error);
    bool is_text = valid_length(text.data, text.length) == text.length;
    *first = -1;
    for (int has_line = 0; has_line < 2 && is_read && is_text && *first < 0; has_line++) {
        Ids ids = {0};
        is_read = encode_plain(tokenizer, has_line ? (Span){line.data, line.length} : text, &ids, error);
        *first = first_of(tokenizer, &ids, has_line ? 4 : 0, text);
        free_ids(&ids);
    }
    free_bytes(&line);
    if (*first >= 0 && *first < vocab_size) return is_read;
    for (size_t id = 0, longest = 1, length; id < (size_t)vocab_size; id++) {
        if ((length = spelled(tokenizer, (int32_t)id, text)) >= longest) *first = (int32_t)id, longest = length;
    }
    return is_read;
}

bool allow_way_out(const Budget *budget, uint8_t *mask, int32_t vocab_size, qsample_error *error) {
    const char *due = way_out(&budget->thoughts);
    if (budget->begun.length) { /* the character is finished first */
        for (int32_t id = 0; id < vocab_size; id++) {
            Span token = token_bytes(budget->tokenizer, id);
            mask[id] = token.length == 1 && (*token.data & 0xC0) == 0x80;
        }
        return true;
    }
    int32_t first;
    Span text = {due, 0};
    while (due[text.length] && !is_mark(due[text.length])) text.length++;
    if (!text.length) first = marked_token(&budget->thoughts.markers, *due);
    else if (!first_token(budget->tokenizer, text, vocab_size, &first, error)) return false;
    if (first >= 0 && first < vocab_size) mask[first] = true;
    return true;
}
