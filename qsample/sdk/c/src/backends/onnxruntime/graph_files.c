/* A graph names its weights' files itself, so this reads as much of protobuf's wire format as leads to those names. */
#include "graph_files.h"

enum { DEEPEST = 100, LONGEST_NAME = 255 }; /* protobuf itself reads no deeper */
enum { VARINT = 0, FIXED_64 = 1, DELIMITED = 2, FIXED_32 = 5 };
enum { KEY = 1, VALUE = 2 }; /* the fields of an entry */

typedef enum { MODEL, TRAINING, FUNCTION, GRAPH, NODE, ATTRIBUTE, SPARSE, TENSOR, ENTRY, OPERATOR } Message;

/* From onnx.proto: the fields through which a tensor, or a node's operator, can be reached. */
static const struct {
    Message parent;
    uint32_t field;
    Message child;
} CHILDREN[] = {
    {MODEL, 7, GRAPH},       {MODEL, 20, TRAINING},  {MODEL, 25, FUNCTION},     {TRAINING, 1, GRAPH},
    {TRAINING, 2, GRAPH},    {FUNCTION, 7, NODE},    {FUNCTION, 11, ATTRIBUTE}, {GRAPH, 1, NODE},
    {GRAPH, 5, TENSOR},      {GRAPH, 15, SPARSE},    {NODE, 4, OPERATOR},       {NODE, 5, ATTRIBUTE},
    {ATTRIBUTE, 5, TENSOR},  {ATTRIBUTE, 6, GRAPH},  {ATTRIBUTE, 10, TENSOR},   {ATTRIBUTE, 11, GRAPH},
    {ATTRIBUTE, 22, SPARSE}, {ATTRIBUTE, 23, SPARSE}, {SPARSE, 1, TENSOR},      {SPARSE, 2, TENSOR},
    {TENSOR, 13, ENTRY},
};

typedef struct {
    const char *data;
    size_t size;
} Span;

typedef struct {
    Bundle *bundle;
    const char *file;
    qsample_error *error;
} Search;

static bool spells(Span span, const char *text) {
    return span.size == strlen(text) && !memcmp(span.data, text, span.size);
}

static bool take_bytes(Span *rest, uint64_t size, Span *taken) {
    if (size > rest->size) return false;
    *taken = (Span){rest->data, size};
    *rest = (Span){rest->data + size, rest->size - size};
    return true;
}

static bool take_varint(Span *rest, uint64_t *value) {
    *value = 0;
    Span byte;
    for (int shift = 0; shift < 64 && take_bytes(rest, 1, &byte); shift += 7) {
        *value |= (uint64_t)(*byte.data & 0x7F) << shift;
        if (!(*byte.data & 0x80)) return true;
    }
    return false;
}

/* `number` is 0 for a field that is neither a string nor a message. */
static bool take_field(const Search *search, Span *rest, uint32_t *number, Span *content) {
    uint64_t tag, size;
    *number = 0, *content = (Span){0};
    if (take_varint(rest, &tag) && tag <= UINT32_MAX) { /* parsers disagree on a larger tag, and on other wire types */
        int wire = tag & 7;
        if (wire == VARINT && take_varint(rest, &size)) return true;
        if ((wire == FIXED_64 || wire == FIXED_32) && take_bytes(rest, wire == FIXED_64 ? 8 : 4, content)) return true;
        *number = (uint32_t)(tag >> 3);
        if (wire == DELIMITED && take_varint(rest, &size) && take_bytes(rest, size, content)) return true;
    }
    return damaged(search->bundle, search->error, "%.80s is not an ONNX graph", search->file);
}

/* Of a field that is given twice, protobuf keeps the last. */
static bool verify_entry(const Search *search, Span rest) {
    Span key = {"", 0}, value = {"", 0}, content;
    for (uint32_t number; rest.size;) {
        if (!take_field(search, &rest, &number, &content)) return false;
        if (number == KEY) key = content;
        if (number == VALUE) value = content;
    }
    if (!spells(key, "location")) return true;
    char name[LONGEST_NAME + 1] = "";
    memcpy(name, value.data, value.size < LONGEST_NAME ? value.size : LONGEST_NAME);
    if (spells(value, name) && has_file(search->bundle, name)) return file_path(search->bundle, name, search->error);
    return damaged(search->bundle, search->error, "%.80s reads %.80s, which qsample.json does not list", search->file,
                   name);
}

static bool verify_message(const Search *search, Message message, Span rest, int depth) {
    if (message == ENTRY) return verify_entry(search, rest);
    if (message == OPERATOR) { /* that operator loads a compiled engine, from any path or from itself */
        return !spells(rest, "EPContext") ||
               damaged(search->bundle, search->error, "%.80s holds compiled code, in an EPContext node", search->file);
    }
    if (depth > DEEPEST) return damaged(search->bundle, search->error, "%.80s is nested too deeply", search->file);
    while (rest.size) {
        uint32_t number;
        Span content;
        if (!take_field(search, &rest, &number, &content)) return false;
        for (size_t index = 0; index < sizeof CHILDREN / sizeof *CHILDREN; index++) {
            if (CHILDREN[index].parent != message || CHILDREN[index].field != number) continue;
            if (!verify_message(search, CHILDREN[index].child, content, depth + 1)) return false;
        }
    }
    return true;
}

const char *verify_graph(Bundle *bundle, const char *name, qsample_error *error) {
    const char *file = as_string(cJSON_GetArrayItem(member(member(bundle->manifest, "graphs"), name), 0), NULL);
    if (!file) {
        damaged(bundle, error, "qsample.json: graphs names no file for %.60s", name);
        return NULL;
    }
    const MappedFile *bytes = file_bytes(bundle, file, error);
    if (!bytes) return NULL;
    bool is_verified = verify_message(&(Search){bundle, file, error}, MODEL, (Span){bytes->data, bytes->size}, 0);
    evict_file_pages(bytes, 0, bytes->size);
    return is_verified ? file : NULL;
}
