#include "stops.h"

Stops new_stops(const Tokenizer *tokenizer, const char *const *strings, size_t count) {
    Stops stops = {.tokenizer = tokenizer, .strings = strings, .count = count};
    for (size_t at = 0; at < count; at++) {
        if (strlen(strings[at]) > stops.longest) stops.longest = strlen(strings[at]);
    }
    return stops;
}

void free_stops(Stops *stops) {
    free_ids(&stops->names);
    free_bytes(&stops->view);
    free_ids(&stops->places);
}

static void show_text(Stops *stops, Span text, size_t start, size_t end) {
    add_bytes(&stops->view, text.data + start, end - start);
    for (size_t at = start; at < end; at++) add_id(&stops->places, (int32_t)at);
}

static size_t show_name(Stops *stops, size_t place, int32_t special) {
    Span name = token_bytes(stops->tokenizer, special);
    add_bytes(&stops->view, name.data, name.length);
    for (size_t at = 0; at < name.length; at++) add_id(&stops->places, (int32_t)place);
    return name.length;
}

/* Make the view, and return how many of its bytes have been searched already. */
static size_t make_view(Stops *stops, Span text, bool with_names, int32_t special) {
    size_t searched = stops->searched < text.length ? stops->searched : text.length;
    size_t start = searched > stops->longest ? searched - stops->longest : 0, done = start;
    cut_bytes(&stops->view, 0);
    stops->places.length = 0;
    size_t first = stops->names.length > 2 * stops->longest ? stops->names.length - 2 * stops->longest : 0;
    for (size_t at = first; with_names && at < stops->names.length; at += 2) {
        size_t place = (size_t)stops->names.data[at];
        if (place < done || place > text.length) continue;
        show_text(stops, text, done, place);
        searched += show_name(stops, done = place, stops->names.data[at + 1]);
    }
    show_text(stops, text, done, text.length);
    if (with_names && special >= 0) show_name(stops, text.length, special);
    if (stops_have_failed(stops)) cut_bytes(&stops->view, 0);
    return searched - start;
}

size_t find_stop(Stops *stops, Span text, int32_t special) {
    size_t first = NOWHERE;
    for (int with_names = 0; with_names < 2; with_names++) {
        size_t searched = make_view(stops, text, with_names, special);
        for (size_t index = 0; index < stops->count; index++) {
            size_t length = strlen(stops->strings[index]);
            size_t at =
                find_string(&stops->view, searched >= length ? searched - length + 1 : 0, stops->strings[index]);
            if (at != NOWHERE && (size_t)stops->places.data[at] < first) first = (size_t)stops->places.data[at];
        }
    }
    if (text.length > stops->searched) stops->searched = text.length;
    if (special >= 0) add_ids(&stops->names, (int32_t[]){(int32_t)text.length, special}, 2);
    return first;
}

size_t safe_length(Stops *stops, Span text, size_t least) {
    size_t safe = text.length;
    for (int with_names = 0; with_names < 2; with_names++) {
        make_view(stops, text, with_names, -1);
        for (size_t at = 0; at < stops->view.length; at++) {
            size_t place = (size_t)stops->places.data[at];
            for (size_t index = 0; index < stops->count && place >= least && place < safe; index++) {
                const char *string = stops->strings[index];
                if (*string == stops->view.data[at] && begins_at(&stops->view, at, string)) safe = place;
            }
        }
    }
    return safe;
}

static bool holds(Span whole, Span part) {
    for (size_t at = 0; at + part.length <= whole.length; at++) {
        if (!part.length || !memcmp(whole.data + at, part.data, part.length)) return true;
    }
    return false;
}

bool overlaps_a_stop(const Stops *stops, int32_t special) {
    Span name = token_bytes(stops->tokenizer, special);
    for (size_t index = 0; index < stops->count; index++) {
        Span string = {stops->strings[index], strlen(stops->strings[index])};
        if (holds(name, string) || holds(string, name)) return true;
    }
    return false;
}
