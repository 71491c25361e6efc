/* Read the tables that an export compiles from a tokenizer and a chat template (see docs/reference/text-tables.md).
 *
 * The binary file is used where it is mapped. A row is checked when it is read, so opening touches none of it. */
#pragma once

#include "tokenizer.h"

enum { TABLE_VERSION = 1, LONGEST_TOKEN = 512, LONGEST_TEXT = 1 << 26 };

/* Rows of 32-bit words, which lie within `file`. */
typedef struct {
    const MappedFile *file;
    size_t offset, count, width;
} Array;

/* A row of a lexicon, which is an array of tokens in the order of their bytes. */
typedef struct {
    Span text;
    int32_t id;
    uint32_t flags;
} Entry;

enum { LEXICON_WIDTH = 4, CLASSES_WIDTH = 2 };
enum { SPECIAL = 1, STRIPS_LEFT = 2, STRIPS_RIGHT = 4, SINGLE_WORD = 8, BEGINS_AS_WORD = 16 }; /* of an added token */

/* The tokens of a lexicon that begin as a text does, for `next_prefix`. */
typedef struct {
    const Array *lexicon;
    Span text;
    size_t first, end, depth;
} Prefixes;

/* A table's JSON, for `cJSON_Delete`. If the bundle has no usable one, the message begins with `consequence`. */
cJSON *read_table(Bundle *bundle, const char *name, const char *source, const char *consequence, qsample_error *error);
/* These three return false if the JSON is not what they read. */
bool read_array(const MappedFile *file, const cJSON *place, size_t width, Array *array);
bool read_text(const cJSON *string, Span *text);
bool read_ids(const cJSON *list, Ids *ids);
bool are_ids(const Ids *ids, const cJSON *list);

/* Every platform that the kernels run on is little-endian, as the file is. */
static inline uint32_t word_at(const Array *array, size_t row, size_t column) {
    uint32_t word;
    memcpy(&word, array->file->data + array->offset + (row * array->width + column) * sizeof word, sizeof word);
    return word;
}

/* The string whose offset and length are a row's first two words. It is empty if it would lie outside the file. */
Span string_at(const Array *array, size_t row);
/* A character's class, by rows that each hold a first code point and the class that begins there. */
uint8_t class_of(const Array *classes, int32_t character);

/* The id of a token, or -1. */
int32_t find_token(const Array *lexicon, Span text);
/* Find the first token that begins with `text` and is longer. */
bool find_longer(const Array *lexicon, Span text, Entry *entry);
static inline Prefixes prefixes_of(const Array *lexicon, Span text) {
    return (Prefixes){lexicon, text, 0, lexicon->count, 0};
}
/* Find the next token that the text begins with, from the shortest on. None is empty. */
bool next_prefix(Prefixes *prefixes, Entry *entry);
bool longest_prefix(const Array *lexicon, Span text, Entry *entry);
