#include "checksums.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/lists.h"
#include "base/utf8.h"

enum { HASHED_AT_ONCE = 1 << 22, MOST_DIGITS = 17 };

bool file_checksum(const MappedFile *file, char checksum[CHECKSUM_BYTES]) {
    XXH3_state_t *state = XXH3_createState();
    if (!state) return false;
    XXH3_128bits_reset(state);
    for (size_t at = 0; at < file->size; at += HASHED_AT_ONCE) {
        size_t size = file->size - at < HASHED_AT_ONCE ? file->size - at : HASHED_AT_ONCE;
        XXH3_128bits_update(state, file->data + at, size);
        evict_file_pages(file, at, size);
    }
    XXH128_hash_t hash = XXH3_128bits_digest(state);
    XXH3_freeState(state);
    snprintf(checksum, CHECKSUM_BYTES, "%016llx%016llx", (unsigned long long)hash.high64,
             (unsigned long long)hash.low64);
    return true;
}

/* The fewest digits that read back as `number`, and the power of ten of the first. The locale's point is left out. */
static int shortest_digits(double number, char digits[MOST_DIGITS + 1]) {
    char written[MOST_DIGITS + 24], *letter = written;
    for (int count = 1; count <= MOST_DIGITS; count++) {
        snprintf(written, sizeof written, "%.*e", count - 1, number);
        if (strtod(written, NULL) == number) break;
    }
    for (; *letter != 'e'; letter++) {
        if (isdigit((unsigned char)*letter)) *digits++ = *letter;
    }
    *digits = 0;
    return atoi(letter + 1);
}

static void write_float(Bytes *out, double number) {
    char digits[MOST_DIGITS + 1], text[64];
    if (signbit(number)) add_string(out, "-");
    if (!isfinite(number)) {
        add_string(out, "Infinity");
        return;
    }
    int power = shortest_digits(fabs(number), digits), count = (int)strlen(digits);
    const char *zeros = "0000000000000000";
    if (power < -4 || power > 15) {
        snprintf(text, sizeof text, "%c%s%se%+03d", *digits, count > 1 ? "." : "", digits + 1, power);
    } else if (power < 0) {
        snprintf(text, sizeof text, "0.%.*s%s", -power - 1, zeros, digits);
    } else if (count <= power + 1) {
        snprintf(text, sizeof text, "%s%.*s.0", digits, power + 1 - count, zeros);
    } else {
        snprintf(text, sizeof text, "%.*s.%s", power + 1, digits, digits + power + 1);
    }
    add_string(out, text);
}

static void write_string(Bytes *out, const char *string) {
    static const char ESCAPED[] = "\"\\\n\r\t\b\f", LETTERS[] = "\"\\nrtbf";
    add_string(out, "\"");
    for (const uint8_t *at = (const uint8_t *)string; *at;) {
        char text[24] = {(char)*at};
        utf8proc_int32_t code;
        utf8proc_ssize_t size = utf8proc_iterate(at, -1, &code);
        const char *escaped = strchr(ESCAPED, *at);
        if (escaped) {
            snprintf(text, sizeof text, "\\%c", LETTERS[escaped - ESCAPED]);
        } else if (code > 0xFFFF) {
            snprintf(text, sizeof text, "\\u%04x\\u%04x", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF));
        } else if (size > 0 && (code < ' ' || code > '~')) {
            snprintf(text, sizeof text, "\\u%04x", code);
        }
        add_string(out, text);
        at += size > 0 ? size : 1;
    }
    add_string(out, "\"");
}

static int by_key(const void *first, const void *second) {
    return strcmp((*(const cJSON *const *)first)->string, (*(const cJSON *const *)second)->string);
}

static void write_value(Bytes *out, const cJSON *value);

static void write_items(Bytes *out, const cJSON *value, bool has_keys) {
    size_t count = 0;
    const cJSON **items = calloc((size_t)cJSON_GetArraySize(value) + 1, sizeof *items);
    out->has_failed |= !items;
    if (!items) return;
    FOR_EACH(item, value) items[count++] = item;
    if (has_keys) qsort(items, count, sizeof *items, by_key);
    add_string(out, has_keys ? "{" : "[");
    for (size_t at = 0; at < count; at++) {
        if (at) add_string(out, ", ");
        if (has_keys) write_string(out, items[at]->string);
        if (has_keys) add_string(out, ": ");
        write_value(out, items[at]);
    }
    add_string(out, has_keys ? "}" : "]");
    free(items);
}

static void write_value(Bytes *out, const cJSON *value) {
    if (cJSON_IsObject(value) || cJSON_IsArray(value)) write_items(out, value, cJSON_IsObject(value));
    else if (cJSON_IsString(value)) write_string(out, value->valuestring);
    else if (cJSON_IsNumber(value)) write_float(out, value->valuedouble);
    else add_string(out, cJSON_IsTrue(value) ? "true" : cJSON_IsFalse(value) ? "false" : "null");
}

bool key_checksum(const cJSON *value, char checksum[CHECKSUM_BYTES]) {
    Bytes text = {0};
    write_value(&text, value);
    snprintf(checksum, CHECKSUM_BYTES, "%016llx", (unsigned long long)XXH3_64bits(string_of(&text), text.length));
    bool is_whole = !text.has_failed;
    free_bytes(&text);
    return is_whole;
}
