#include "thoughts.h"

#include <stdlib.h>

#include "text/spans.h"

static bool is_blank(int32_t c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; }

static size_t leading_blanks(const Bytes *text) {
    return text->length - strip_left(span_of_bytes(text), is_blank).length;
}

static bool mark(const Thoughts *thoughts, Bytes *marked, const char *text) {
    add_marked(marked, &thoughts->markers, span_of(text));
    return !marked->has_failed;
}

bool open_thoughts(Thoughts *thoughts, const Tokenizer *tokenizer, Turn turn, qsample_error *error) {
    const ReasoningFormat *format = turn.reasoning;
    *thoughts = (Thoughts){.stage = turn.is_reasoning ? IN_REASONING : AT_START, .strips = true};
    if (!find_markers(&thoughts->markers, tokenizer, format, error)) return false;
    if (!(thoughts->answers = new_zeros(format->answer_count, sizeof(Bytes), error))) return false;
    thoughts->answer_count = format->answer_count;
    bool is_whole = mark(thoughts, &thoughts->opening, format->opening) &&
                    mark(thoughts, &thoughts->closing, format->closing) &&
                    mark(thoughts, &thoughts->preamble, format->preamble);
    for (size_t at = 0; at < format->answer_count; at++) {
        is_whole = is_whole && mark(thoughts, &thoughts->answers[at], format->answers[at]);
    }
    if (!is_whole) return out_of_memory(error);
    return (thoughts->opening.length && thoughts->closing.length) ||
           refuse(error, QSAMPLE_BAD_BUNDLE, "this model's reasoning format lacks an opening or a closing");
}

void close_thoughts(Thoughts *thoughts) {
    for (size_t at = 0; at < thoughts->answer_count; at++) free_bytes(&thoughts->answers[at]);
    free(thoughts->answers);
    free_bytes(&thoughts->opening);
    free_bytes(&thoughts->closing);
    free_bytes(&thoughts->preamble);
    free_bytes(&thoughts->held);
}

/* Go on to a stage, past the first `length` bytes that are held. */
static void enter(Thoughts *thoughts, Stage stage, size_t length) {
    drop_bytes(&thoughts->held, length);
    thoughts->stage = stage;
    thoughts->strips = true;
}

static void read_opening(Thoughts *thoughts, bool is_last) {
    size_t start = leading_blanks(&thoughts->held);
    if (has_at(&thoughts->held, start, thoughts->opening.data)) {
        enter(thoughts, IN_REASONING, start + thoughts->opening.length);
    } else if (is_last || !begins_at(&thoughts->held, start, thoughts->opening.data)) {
        thoughts->stage = ENDED;
    }
}

/* Any header that is not the reasoning's or a preamble's begins the answer. */
static void read_header(Thoughts *thoughts, bool is_last) {
    Bytes *held = &thoughts->held;
    size_t start = leading_blanks(held), count = thoughts->answer_count + 1 + (thoughts->preamble.length > 0);
    bool may_be_known = false;
    for (size_t at = 0; at < count; at++) {
        Stage stage = at == 0 ? IN_REASONING : at <= thoughts->answer_count ? ENDED : IN_PREAMBLE;
        const Bytes *header = !at              ? &thoughts->opening
                              : stage == ENDED ? &thoughts->answers[at - 1]
                                               : &thoughts->preamble;
        if (has_at(held, start, header->data)) {
            enter(thoughts, stage, start + header->length);
            thoughts->is_answering = stage == ENDED;
            return;
        }
        may_be_known |= begins_at(held, start, header->data);
    }
    char first[] = {thoughts->opening.data[0], 0}, last[] = {thoughts->opening.data[thoughts->opening.length - 1], 0};
    bool is_header = is_mark(*first) && is_mark(*last) && has_at(held, start, first);
    size_t end = is_header ? find_string(held, start, last) : NOWHERE;
    if (end != NOWHERE) enter(thoughts, ENDED, end + 1);
    else if (!is_header && !may_be_known) thoughts->stage = ENDED;
    else if (is_last) cut_bytes(held, 0);
}

/* Give `out` what certainly precedes the closing, less the space at its end. */
static void read_block(Thoughts *thoughts, bool is_last, Bytes *out) {
    Bytes *held = &thoughts->held;
    if (thoughts->strips) drop_bytes(held, leading_blanks(held));
    size_t closing = find_string(held, 0, thoughts->closing.data), taken = closing;
    if (closing == NOWHERE) {
        for (taken = is_last ? held->length : 0; !begins_at(held, taken, thoughts->closing.data);) taken++;
    }
    while ((closing != NOWHERE || !is_last) && taken && is_blank(held->data[taken - 1])) taken--;
    add_bytes(out, string_of(held), taken);
    thoughts->strips &= !taken;
    if (closing == NOWHERE) {
        drop_bytes(held, taken);
    } else {
        thoughts->was_closed = true;
        enter(thoughts, thoughts->answer_count ? AT_START : IN_GAP, closing + thoughts->closing.length);
    }
}

void feed_thoughts(Thoughts *thoughts, const Bytes *text, bool is_last, Bytes *reasoning, Bytes *preamble) {
    size_t before = preamble->length;
    add_bytes(&thoughts->held, string_of(text), text->length);
    for (Stage stage = ENDED; stage != thoughts->stage && thoughts->stage != ENDED;) {
        stage = thoughts->stage;
        if (stage == IN_GAP) {
            drop_bytes(&thoughts->held, leading_blanks(&thoughts->held));
            if (thoughts->held.length || is_last) thoughts->stage = ENDED;
        } else if (stage == AT_START) {
            (thoughts->answer_count ? read_header : read_opening)(thoughts, is_last);
        } else {
            read_block(thoughts, is_last, stage == IN_REASONING ? reasoning : preamble);
        }
    }
    thoughts->has_preamble |= preamble->length > before;
    if (thoughts->has_preamble && thoughts->is_answering) add_string(preamble, "\n\n");
}

bool is_closing(const Thoughts *thoughts, const char *stop) {
    Span text = strip_right(strip_left(span_of(stop), is_blank), is_blank);
    Bytes marked = {0};
    add_marked(&marked, &thoughts->markers, text);
    bool is_same = !strcmp(string_of(&marked), thoughts->closing.data);
    free_bytes(&marked);
    return is_same;
}

char end_of_answer(const Thoughts *thoughts) {
    return thoughts->answer_count && is_mark(*thoughts->closing.data) ? *thoughts->closing.data : 0;
}

const char *way_out(const Thoughts *thoughts) {
    bool needs_header = thoughts->stage == AT_START && thoughts->was_closed;
    if (thoughts->stage != IN_REASONING && !needs_header) return "";
    const Bytes *due = needs_header ? &thoughts->answers[0] : &thoughts->closing, *held = &thoughts->held;
    size_t written = due->length ? due->length - 1 : 0;
    while (written && (written > held->length || !begins_at(held, held->length - written, due->data))) written--;
    return due->data + written;
}
