/* Find stop strings in an output that grows. A special token adds nothing to its text, but its name can stop it. */
#pragma once

#include "text/tokenizer.h"

typedef struct {
    const Tokenizer *tokenizer;
    const char *const *strings;
    size_t count, longest;
    size_t searched; /* how many bytes of the text */
    Ids names;       /* pairs of an offset in the text, and a special token there */
    Bytes view;      /* the end of the text, with or without those tokens' names */
    Ids places;      /* for each byte of the view, its offset in the text */
} Stops;

Stops new_stops(const Tokenizer *tokenizer, const char *const *strings, size_t count);
void free_stops(Stops *stops);
static inline bool stops_have_failed(const Stops *stops) {
    return stops->names.has_failed || stops->view.has_failed || stops->places.has_failed;
}

/* The offset of the first stop string that the new end of `text`, or a `special` token, completes; or NOWHERE.
 * `special` is -1 if the latest token was not one. */
size_t find_stop(Stops *stops, Span text, int32_t special);
/* How much of `text` no later stop string can cut off. The first `least` bytes are safe. */
size_t safe_length(Stops *stops, Span text, size_t least);
/* Whether a special token's name lies within a stop string, or holds one. */
bool overlaps_a_stop(const Stops *stops, int32_t special);
