/* The unigram model: of all the ways to cut a word into pieces, take the one with the highest total score. */
#include "encoding.h"

/* The best way to reach an offset in the word. */
typedef struct {
    double score;
    int32_t id;      /* of its last piece */
    uint32_t length; /* of that piece, or 0 while there is no way */
    uint32_t next;   /* the offset at which the following piece ends, in the best way through the whole word */
} Way;

/* An id that has no score gets the last, which is an unknown character's. */
static double score_of(const Array *scores, int32_t id) {
    size_t row = (uint32_t)id < scores->count ? (size_t)id : scores->count - 1;
    uint64_t bits = (uint64_t)word_at(scores, row, 1) << 32 | word_at(scores, row, 0);
    double score;
    memcpy(&score, &bits, sizeof score);
    return score;
}

static void consider(Way *from, size_t length, int32_t id, double score) {
    Way way = {from->score + score, id, (uint32_t)length, 0};
    if (!from[length].length || way.score > from[length].score) from[length] = way;
}

static bool add_unknown(Encoding *encoding, Span text) {
    const Model *model = &encoding->tokenizer->model;
    int32_t id = find_token(&model->pieces, text);
    if (id >= 0 || !can_fall_back(model, text)) return add_piece(encoding, id >= 0 ? id : model->unknown, text);
    for (size_t at = 0; at < text.length; at++) add_id(encoding->ids, byte_token(model, text.data[at]));
    return true;
}

bool encode_by_unigram(Encoding *encoding, Span word) {
    const Model *model = &encoding->tokenizer->model;
    Way *ways = scratch(encoding, word.length + 1, sizeof *ways);
    if (!ways) return false;
    memset(ways, 0, (word.length + 1) * sizeof *ways);
    for (size_t at = 0, start = 0; at < word.length; start = at) {
        next_character(word, &at);
        Prefixes prefixes = prefixes_of(&model->pieces, slice_from(word, start));
        bool is_known = false;
        for (Entry piece; next_prefix(&prefixes, &piece);) {
            consider(&ways[start], piece.text.length, piece.id, score_of(&model->scores, piece.id));
            is_known |= piece.text.length == at - start;
        }
        if (!is_known) consider(&ways[start], at - start, model->unknown, score_of(&model->scores, -1));
    }

    for (size_t end = word.length; end; end -= ways[end].length) ways[end - ways[end].length].next = (uint32_t)end;
    for (size_t start = 0, end; start < word.length; start = end) {
        end = ways[start].next;
        if (ways[end].id != model->unknown) {
            if (!add_piece(encoding, ways[end].id, slice(word, start, end))) return false;
            continue;
        }
        while (end < word.length && ways[ways[end].next].id == model->unknown) end = ways[end].next;
        if (!add_unknown(encoding, slice(word, start, end))) return false;
    }
    return true;
}
