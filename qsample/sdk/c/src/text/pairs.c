/* Byte-pair encoding: begin with a word's characters, and merge the neighbours of the best rank until none can be. */
#include "encoding.h"

/* A token in a linked list. The last has the word's count of symbols as `next`, and the first has -1 as `previous`. */
typedef struct {
    int32_t id; /* or -1, once it is merged into the previous one */
    int32_t previous, next;
    uint32_t start; /* in the word */
} Symbol;

typedef struct {
    uint32_t rank;
    int32_t left, merged;
} Merge;

typedef struct {
    const Model *model;
    Symbol *symbols;
    int32_t count;
    Merge *heap; /* each symbol adds one at first, and each merge that is made takes one and adds at most two */
    size_t heap_size;
} Word;

static void add_symbol(Word *word, int32_t id, size_t start) {
    word->symbols[word->count] = (Symbol){id, word->count - 1, word->count + 1, (uint32_t)start};
    word->count++;
}

static void add_characters(Word *word, Span text) {
    const Model *model = word->model;
    bool is_waiting = false; /* an unknown token, which in `tokenizers` the bytes of a later character overtake */
    for (size_t at = 0, start = 0; at < text.length; start = at) {
        next_character(text, &at);
        int32_t id = find_token(&model->pieces, slice(text, start, at));
        if (id < 0 && can_fall_back(model, slice(text, start, at))) {
            for (size_t byte = start; byte < at; byte++) add_symbol(word, byte_token(model, text.data[byte]), byte);
            continue;
        }
        if (is_waiting && (id >= 0 || !model->fuses_unknown)) add_symbol(word, model->unknown, start);
        if (id >= 0) add_symbol(word, id, start);
        is_waiting = id < 0 && model->unknown >= 0;
    }
    if (is_waiting) add_symbol(word, model->unknown, text.length);
}

/* Find how the symbol `left` merges with the next. */
static bool find_merge(const Word *word, int32_t left, Merge *merge) {
    if (left < 0 || word->symbols[left].id < 0 || word->symbols[left].next == word->count) return false;
    const Array *merges = &word->model->merges;
    uint64_t pair = (uint64_t)word->symbols[left].id << 32 | (uint32_t)word->symbols[word->symbols[left].next].id;
    for (size_t first = 0, end = merges->count; first < end;) {
        size_t middle = first + (end - first) / 2;
        uint64_t found = (uint64_t)word_at(merges, middle, 0) << 32 | word_at(merges, middle, 1);
        if (found == pair) {
            *merge = (Merge){word_at(merges, middle, 2), left, (int32_t)word_at(merges, middle, 3)};
            return true;
        }
        if (found < pair) first = middle + 1;
        else end = middle;
    }
    return false;
}

static bool goes_first(Merge a, Merge b) { return a.rank != b.rank ? a.rank < b.rank : a.left < b.left; }

static void offer(Word *word, int32_t left) {
    Merge merge;
    if (!find_merge(word, left, &merge)) return;
    size_t at = word->heap_size++;
    for (; at && goes_first(merge, word->heap[(at - 1) / 2]); at = (at - 1) / 2) {
        word->heap[at] = word->heap[(at - 1) / 2];
    }
    word->heap[at] = merge;
}

static Merge take_best(Word *word) {
    Merge best = word->heap[0], last = word->heap[--word->heap_size];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < word->heap_size; at = child) {
        child += child + 1 < word->heap_size && goes_first(word->heap[child + 1], word->heap[child]);
        if (!goes_first(word->heap[child], last)) break;
        word->heap[at] = word->heap[child];
    }
    word->heap[at] = last;
    return best;
}

bool encode_by_pairs(Encoding *encoding, Span text) {
    Symbol *symbols = scratch(encoding, text.length, sizeof(Symbol) + 2 * sizeof(Merge));
    if (!symbols) return false;
    Word word = {.model = &encoding->tokenizer->model, .symbols = symbols, .heap = (Merge *)(symbols + text.length)};
    add_characters(&word, text);
    for (int32_t left = 0; left < word.count; left++) offer(&word, left);

    while (word.heap_size) {
        Merge best = take_best(&word), current;
        if (!find_merge(&word, best.left, &current) || current.merged != best.merged) continue; /* it is out of date */
        Symbol *left = &symbols[best.left], *right = &symbols[left->next];
        left->id = best.merged;
        left->next = right->next;
        right->id = -1;
        if (left->next < word.count) symbols[left->next].previous = best.left;
        offer(&word, left->previous);
        offer(&word, best.left);
    }
    for (int32_t at = 0; at < word.count; at = symbols[at].next) {
        size_t end = symbols[at].next < word.count ? symbols[symbols[at].next].start : text.length;
        if (!add_piece(encoding, symbols[at].id, slice(text, symbols[at].start, end))) return false;
    }
    return true;
}
