#include "tables.h"

#include "base/utf8.h"
#include "bundle/checksums.h"
#include "spans.h"

enum { MOST_SOURCES = 16 };

/* Whether the files and the settings that a table was made from are still the bundle's. A user may edit the latter. */
static bool is_current(const Bundle *bundle, const cJSON *table, qsample_error *error) {
    const cJSON *files = member(table, "made_from"), *settings = member(table, "generation");
    if (cJSON_GetArraySize(files) > MOST_SOURCES || cJSON_GetArraySize(settings) > MOST_SOURCES) return false;
    FOR_EACH(expected, files) {
        const cJSON *listing = member(member(bundle->manifest, "files"), expected->string);
        if (!is_string(member(listing, "xxh3_128"), as_string(expected, ""))) return false;
    }
    FOR_EACH(expected, settings) {
        char found[CHECKSUM_BYTES];
        const cJSON *setting = member(member(bundle->manifest, "generation"), expected->string);
        if (!key_checksum(setting, found)) return out_of_memory(error);
        if (!is_string(expected, found)) return false;
    }
    return true;
}

cJSON *read_table(Bundle *bundle, const char *name, const char *source, const char *consequence, qsample_error *error) {
    if (!has_file(bundle, name)) {
        if (has_file(bundle, source)) {
            refuse(error, QSAMPLE_UNSUPPORTED, "%s, since it has no %s. Export it again.", consequence, name);
        } else {
            refuse(error, QSAMPLE_UNSUPPORTED, "%s, since it has no %s", consequence, source);
        }
        return NULL;
    }
    cJSON *table = file_json(bundle, name, error);
    if (!table) return NULL;
    int64_t version = as_integer(member(table, "version"), 1, INT32_MAX, 0);
    if (!version) {
        damaged(bundle, error, "%s has no version", name);
    } else if (version != TABLE_VERSION) {
        refuse(error, QSAMPLE_UNSUPPORTED, "%s, since %s is from a later qsample. Upgrade this library.", consequence,
               name);
    } else if (!is_current(bundle, table, error)) {
        refuse(error, QSAMPLE_UNSUPPORTED, "%s, since what %s was made from has changed. Export it again.",
               consequence, name);
    } else if (member(table, "refusal")) {
        refuse(error, QSAMPLE_UNSUPPORTED, "%s, since the C library cannot follow its %s: %.300s", consequence, source,
               as_string(member(table, "refusal"), ""));
    } else {
        return table;
    }
    cJSON_Delete(table);
    return NULL;
}

bool read_array(const MappedFile *file, const cJSON *place, size_t width, Array *array) {
    int64_t offset = as_integer(cJSON_GetArrayItem(place, 0), 0, UINT32_MAX, -1);
    int64_t count = as_integer(cJSON_GetArrayItem(place, 1), 0, INT32_MAX, -1);
    if (offset < 0 || count < 0 || (uint64_t)offset + (uint64_t)count * width * 4 > file->size) return false;
    *array = (Array){file, (size_t)offset, (size_t)count, width};
    return true;
}

bool read_text(const cJSON *string, Span *text) {
    *text = span_of(as_string(string, ""));
    return cJSON_IsString(string) && valid_length(text->data, text->length) == text->length;
}

bool read_ids(const cJSON *list, Ids *ids) {
    FOR_EACH(each, list) {
        int32_t id = (int32_t)as_integer(each, 0, MAX_VOCAB - 1, -1);
        if (id < 0) return false;
        add_id(ids, id);
    }
    return cJSON_IsArray(list);
}

bool are_ids(const Ids *ids, const cJSON *list) {
    size_t count = 0;
    FOR_EACH(each, list) {
        if (count == ids->length || ids->data[count++] != as_integer(each, 0, MAX_VOCAB, -1)) return false;
    }
    return count == ids->length;
}

Span string_at(const Array *array, size_t row) {
    uint64_t offset = word_at(array, row, 0), length = word_at(array, row, 1);
    return offset + length <= array->file->size ? (Span){array->file->data + offset, (size_t)length} : span_of("");
}

uint8_t class_of(const Array *classes, int32_t character) {
    size_t first = 0, end = classes->count;
    while (first < end) {
        size_t middle = first + (end - first) / 2;
        if (word_at(classes, middle, 0) <= (uint32_t)character) first = middle + 1;
        else end = middle;
    }
    return first ? (uint8_t)word_at(classes, first - 1, 1) : 0;
}

static Entry entry_at(const Array *lexicon, size_t row) {
    return (Entry){string_at(lexicon, row), (int32_t)word_at(lexicon, row, 2), word_at(lexicon, row, 3)};
}

/* The first row whose token sorts after `text`. */
static size_t row_after(const Array *lexicon, Span text) {
    size_t first = 0, end = lexicon->count;
    while (first < end) {
        size_t middle = first + (end - first) / 2;
        Span token = string_at(lexicon, middle);
        int order = memcmp(token.data, text.data, token.length < text.length ? token.length : text.length);
        if (order < 0 || (!order && token.length <= text.length)) first = middle + 1;
        else end = middle;
    }
    return first;
}

int32_t find_token(const Array *lexicon, Span text) {
    size_t row = row_after(lexicon, text);
    if (!row) return -1;
    Entry entry = entry_at(lexicon, row - 1);
    return entry.text.length == text.length && starts_with(entry.text, text) ? entry.id : -1;
}

bool find_longer(const Array *lexicon, Span text, Entry *entry) {
    size_t row = row_after(lexicon, text);
    if (row == lexicon->count) return false;
    *entry = entry_at(lexicon, row);
    return starts_with(entry->text, text);
}

/* The first of the remaining rows whose next byte is at least `byte`. */
static size_t row_from(const Prefixes *prefixes, int byte) {
    size_t first = prefixes->first, end = prefixes->end;
    while (first < end) {
        size_t middle = first + (end - first) / 2;
        Span token = string_at(prefixes->lexicon, middle);
        if (token.length <= prefixes->depth || (uint8_t)token.data[prefixes->depth] < byte) first = middle + 1;
        else end = middle;
    }
    return first;
}

bool next_prefix(Prefixes *prefixes, Entry *entry) {
    while (prefixes->depth < prefixes->text.length && prefixes->depth < LONGEST_TOKEN) {
        int byte = (uint8_t)prefixes->text.data[prefixes->depth];
        prefixes->first = row_from(prefixes, byte);
        prefixes->end = row_from(prefixes, byte + 1);
        if (prefixes->first == prefixes->end) break;
        if (string_at(prefixes->lexicon, prefixes->first).length != ++prefixes->depth) continue;
        *entry = entry_at(prefixes->lexicon, prefixes->first);
        return true;
    }
    return false;
}

bool longest_prefix(const Array *lexicon, Span text, Entry *entry) {
    Prefixes prefixes = prefixes_of(lexicon, text);
    bool is_found = false;
    while (next_prefix(&prefixes, entry)) is_found = true;
    return is_found;
}
