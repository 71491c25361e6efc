#include "output.h"

#include <stdlib.h>

#include "base/utf8.h"
#include "stops.h"
#include "thoughts.h"

struct Output {
    const Tokenizer *tokenizer;
    OutputRules rules;
    Stops stops;
    Thoughts thoughts;
    bool is_thinking; /* whether the answer has yet to begin. Stop strings apply to the answer alone */
    char end;         /* the mark that ends the answer, or 0 */
    int32_t generated;
    bool is_finished, is_stopped;

    Ids lead_in;     /* decoded before the tokens, so that a decoder which strips a first space leaves theirs alone */
    Ids tokens;      /* settled ones that affect how later ones decode, and then those that are not yet settled */
    size_t context;  /* how many of those are settled */
    Bytes text;      /* the settled text, which no later token can change, without special tokens */
    size_t released; /* how much of that has been given out */
    Ids shown;       /* pairs of an offset in the text, and a special token there that has not been given out */
    Bytes decoded, piece; /* scratch */
    Bytes reasoning, visible; /* what the latest token adds, with its marks */
};

static void begin_after_text(Output *output) {
    output->tokens.length = 0;
    add_ids(&output->tokens, output->lead_in.data, output->lead_in.length);
    output->context = output->tokens.length;
}

Output *open_output(const Tokenizer *tokenizer, OutputRules rules, qsample_error *error) {
    Output *output = new_zeros(1, sizeof *output, error);
    if (!output) return NULL;
    *output = (Output){.tokenizer = tokenizer, .rules = rules, .is_thinking = rules.turn.reasoning,
                       .stops = new_stops(tokenizer, rules.stop, rules.stop_count)};
    if (!encode_plain(tokenizer, (Span){"a", 1}, &output->lead_in, error) ||
        (output->is_thinking && !open_thoughts(&output->thoughts, tokenizer, rules.turn, error))) {
        close_output(output);
        return NULL;
    }
    if (output->is_thinking) output->end = end_of_answer(&output->thoughts);
    if (rules.continues) begin_after_text(output);
    return output;
}

void close_output(Output *output) {
    if (!output) return;
    Bytes *texts[] = {&output->text, &output->decoded, &output->piece, &output->reasoning, &output->visible};
    for (size_t at = 0; at < sizeof texts / sizeof *texts; at++) free_bytes(texts[at]);
    free_ids(&output->lead_in);
    free_ids(&output->tokens);
    free_ids(&output->shown);
    free_stops(&output->stops);
    close_thoughts(&output->thoughts);
    free(output);
}

static bool has_stops(const Output *output) { return output->stops.count && !output->is_thinking; }

/* Append to the text what the unsettled tokens add to it. */
static void add_unsettled(Output *output) {
    Bytes *decoded = &output->decoded;
    cut_bytes(decoded, 0);
    decode_ids(output->tokenizer, output->tokens.data, output->context, decoded);
    size_t known = count_characters(string_of(decoded), decoded->length), start = 0;
    cut_bytes(decoded, 0);
    decode_ids(output->tokenizer, output->tokens.data, output->tokens.length, decoded);
    for (; start < decoded->length; start++) {
        if ((decoded->data[start] & 0xC0) != 0x80 && !known--) break;
    }
    add_bytes(&output->text, string_of(decoded) + start, decoded->length - start);
}

static void settle_tokens(Output *output) {
    Ids *tokens = &output->tokens;
    tokens->length -= output->context;
    if (tokens->length) memmove(tokens->data, tokens->data + output->context, tokens->length * sizeof *tokens->data);
    output->context = tokens->length;
}

static void read_token(Output *output, int32_t id) {
    if (!is_special(output->tokenizer, id)) {
        add_id(&output->tokens, id);
    } else if (!output->rules.skip_special_tokens || mark_of(&output->thoughts.markers, id)) {
        add_unsettled(output);
        begin_after_text(output);
        add_ids(&output->shown, (int32_t[]){(int32_t)output->text.length, id}, 2);
    }
}

/* The length of the text, less the incomplete characters at its end that lie past `least`. */
static size_t whole_length(const Bytes *text, size_t least) {
    size_t length = text->length, size = strlen(REPLACEMENT);
    while (length >= least + size && has_at(text, length - size, REPLACEMENT)) length -= size;
    return length;
}

static void stop_at(Output *output, size_t cut) {
    Ids *shown = &output->shown;
    size_t kept = 0;
    cut_bytes(&output->text, cut);
    for (size_t at = 0; at < shown->length; at += 2) {
        size_t place = (size_t)shown->data[at];
        if (place > cut || (place == cut && overlaps_a_stop(&output->stops, shown->data[at + 1]))) continue;
        shown->data[kept++] = shown->data[at];
        shown->data[kept++] = shown->data[at + 1];
    }
    shown->length = kept;
    output->is_finished = output->is_stopped = true;
}

/* Add to the text whatever no later token can change. `special` is the latest token if it is one, or else -1. */
static void settle(Output *output, int32_t special, bool is_cancelled) {
    const Ids *tokens = &output->tokens;
    /* In a run of byte tokens, one later bad byte spoils them all. */
    bool may_be_settled = output->is_finished || (tokens->length > output->context &&
                                                  !is_byte_token(output->tokenizer, tokens->data[tokens->length - 1]));
    if (!may_be_settled && !has_stops(output)) return;
    size_t before = output->text.length;
    add_unsettled(output);
    size_t whole = whole_length(&output->text, before);
    size_t cut =
        has_stops(output) ? find_stop(&output->stops, (Span){string_of(&output->text), whole}, special) : NOWHERE;
    if (cut != NOWHERE && output->generated >= output->rules.min_tokens) {
        stop_at(output, cut);
    } else if (output->is_finished || (may_be_settled && whole > before && whole == output->text.length)) {
        if (is_cancelled) cut_bytes(&output->text, whole);
        settle_tokens(output);
    } else {
        cut_bytes(&output->text, before);
    }
}

static void release_until(Output *output, size_t end) {
    if (end <= output->released) return;
    add_bytes(&output->piece, output->text.data + output->released, end - output->released);
    output->released = end;
}

/* Put in `piece` the settled text that no stop string can cut off, with its special tokens named or marked. */
static void release(Output *output) {
    Span text = {string_of(&output->text), output->text.length};
    bool holds_back = has_stops(output) && !output->is_finished;
    size_t end = holds_back ? safe_length(&output->stops, text, output->released) : text.length, at = 0;
    Ids *shown = &output->shown;
    cut_bytes(&output->piece, 0);
    for (; at < shown->length && (!holds_back || (size_t)shown->data[at] < end); at += 2) {
        char mark = mark_of(&output->thoughts.markers, shown->data[at + 1]);
        Span name = mark ? (Span){&mark, 1} : token_bytes(output->tokenizer, shown->data[at + 1]);
        release_until(output, (size_t)shown->data[at]);
        add_bytes(&output->piece, name.data, name.length);
    }
    shown->length -= at;
    if (at) memmove(shown->data, shown->data + at, shown->length * sizeof *shown->data);
    release_until(output, end);
}

static bool is_closed_by_a_stop(const Output *output) {
    for (size_t at = 0; at < output->stops.count && output->thoughts.was_closed; at++) {
        if (is_closing(&output->thoughts, output->stops.strings[at])) return true;
    }
    return false;
}

/* Read what precedes the answer. Once that has ended, leave only the start of the answer as the text. */
static void think(Output *output, bool is_cancelled) {
    Thoughts *thoughts = &output->thoughts;
    settle(output, -1, is_cancelled);
    release(output);
    feed_thoughts(thoughts, &output->piece, output->is_finished, &output->reasoning, &output->visible);
    cut_bytes(&output->text, output->released = 0);
    if (is_closed_by_a_stop(output)) {
        output->is_finished = output->is_stopped = true;
    } else if (thoughts->stage == ENDED) {
        output->is_thinking = false;
        for (size_t at = 0; at < thoughts->held.length; at++) {
            char byte = thoughts->held.data[at];
            int32_t place = (int32_t)output->text.length;
            if (is_mark(byte)) add_ids(&output->shown, (int32_t[]){place, marked_token(&thoughts->markers, byte)}, 2);
            else add_bytes(&output->text, &byte, 1);
        }
    }
}

static void answer(Output *output, int32_t special, bool is_cancelled) {
    settle(output, special, is_cancelled);
    release(output);
    size_t end = output->end ? find_string(&output->piece, 0, (char[]){output->end, 0}) : NOWHERE;
    if (end != NOWHERE) output->is_finished = output->is_stopped = true;
    add_bytes(&output->visible, string_of(&output->piece), end == NOWHERE ? output->piece.length : end);
}

bool advance_output(Output *output, int32_t id, Ending ending, Bytes *text, Bytes *reasoning, bool *is_stopped) {
    bool has_text = ending == GOES_ON || ending == IS_LAST, was_thinking = output->is_thinking;
    bool shows_names = !output->rules.skip_special_tokens, is_cancelled = ending == IS_CANCELLED;
    output->generated += !is_cancelled;
    output->is_finished = ending != GOES_ON;
    cut_bytes(&output->reasoning, 0);
    cut_bytes(&output->visible, 0);
    if (has_text) read_token(output, id);
    if (was_thinking) think(output, is_cancelled);
    if (!output->is_thinking) {
        answer(output, has_text && !was_thinking && is_special(output->tokenizer, id) ? id : -1, is_cancelled);
    }
    add_unmarked(reasoning, &output->thoughts.markers, &output->reasoning, shows_names);
    add_unmarked(text, &output->thoughts.markers, &output->visible, shows_names);
    *is_stopped = output->is_stopped;
    return !(output->text.has_failed || output->decoded.has_failed || output->piece.has_failed ||
             output->reasoning.has_failed || output->visible.has_failed || output->tokens.has_failed ||
             output->shown.has_failed || output->thoughts.held.has_failed || stops_have_failed(&output->stops) ||
             text->has_failed || reasoning->has_failed);
}
