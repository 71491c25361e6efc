/* The parts of a tokenizer. Steps rewrite a text and cut it into words, and the model turns each word into ids. */
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "spans.h"
#include "tables.h"

#define TOKENIZER_TABLE "tokenizer_table.json"
enum { MOST_STEPS = 32 };

typedef struct {
    enum { ADDED, NORMALIZE, PREPEND, REPLACE, SPLIT, BYTES } kind;
    Array tokens;  /* the added ones */
    Array classes; /* which characters make words, or can be normalized, or else the class that `pattern` sees */
    utf8proc_option_t form;
    Span old, text;
    bool unless_there, only_first; /* when to prepend */
    pcre2_code *pattern;
    /* A split's parts are matches (1) and gaps (0). Bit 2a + b joins a to a following b, and bit a drops a. */
    int joins, drops;
} Step;

typedef struct {
    enum { PAIRS, UNIGRAM, WORDS } kind;
    Array pieces;
    Array merges;    /* each has two ids, by which they are sorted, then its rank and the merged id */
    Array scores;    /* a double for each id, and then one for an unknown character */
    int32_t unknown; /* or -1 */
    bool falls_back, fuses_unknown, takes_whole_words;
} Model;

struct Tokenizer {
    const Bundle *bundle;
    cJSON *table;
    Step steps[MOST_STEPS];
    size_t step_count;
    Model model;
    Ids before, after;
    Array specials;             /* a lexicon, of their names before any normalization */
    Array tokens, first_tokens; /* by id, the bytes that it adds later in a text and at its start, and its flags */
    size_t stripped_spaces;     /* from the start of a decoded text */
};

/* The work on one text. */
typedef struct {
    const Tokenizer *tokenizer;
    Ids *ids;
    const Ids *marks; /* as for `encode_marked` */
    uint64_t budget;  /* of bytes to write and backtracking to do, since a stranger's steps might ask for any amount */
    Bytes buffers[MOST_STEPS];
    pcre2_match_data *match;
    pcre2_match_context *limits;
    void *scratch; /* the model's */
    size_t scratch_size;
    qsample_error *error;
} Encoding;

/* Encode a text in which special tokens stand only at the offsets in `marks`, or anywhere if that is NULL. */
bool encode_marked(const Tokenizer *tokenizer, Span text, const Ids *marks, Ids *ids, qsample_error *error);

/* Both return false if the JSON is not valid, and set `error` only if there is another reason. */
bool read_step(const MappedFile *file, const cJSON *json, Step *step, qsample_error *error);
bool read_model(const MappedFile *file, const cJSON *json, Model *model);

/* Encode a piece by the steps from `index` on, and then by the model. `is_first` says that it begins the text. */
bool run_steps(Encoding *encoding, size_t index, Span piece, bool is_first);
bool run_split(Encoding *encoding, size_t index, Span piece, bool is_first);
bool add_normalized(const Step *step, Span piece, Bytes *normalized, qsample_error *error);
bool spend(Encoding *encoding, uint64_t amount);

bool encode_word(Encoding *encoding, Span word);
bool encode_by_pairs(Encoding *encoding, Span word);
bool encode_by_unigram(Encoding *encoding, Span word);
/* Append an id that the model chose for `text`. */
bool add_piece(Encoding *encoding, int32_t id, Span text);
/* The id of the token that is named <0xNN>, or -1. */
int32_t byte_token(const Model *model, char byte);
/* Whether the model can spell `text` with such tokens. */
bool can_fall_back(const Model *model, Span text);
/* Memory that lasts until the next word. */
void *scratch(Encoding *encoding, size_t count, size_t size);
