#include "turns.h"

#include <stdio.h>

#include "spans.h"
#include "tables.h"

enum { MOST_ITEMS = 1024, COMPARED_BYTES = 64, PLACE_BYTES = 6 };

static bool are_few(const cJSON *list) { return cJSON_GetArraySize(list) <= MOST_ITEMS; }

bool are_turns_valid(const cJSON *table) {
    const cJSON *rows = member(table, "rows"), *refused = member(table, "refused_contents");
    FOR_EACH(row, rows) {
        Span text;
        FOR_EACH(part, row) {
            if (!cJSON_IsObject(part) && !read_text(part, &text)) return false;
        }
        if (!cJSON_IsArray(row) || !are_few(row)) return false;
    }
    FOR_EACH(texts, refused) {
        if (!are_few(texts)) return false;
    }
    return cJSON_IsObject(rows) && are_few(rows) && are_few(refused);
}

/* Python's strftime in the C locale, whatever locale the program has set. */
static void add_date(Bytes *prompt, char field, const struct tm *now) {
    static const char *const MONTHS[] = {"January", "February", "March",     "April",   "May",      "June",
                                         "July",    "August",   "September", "October", "November", "December"};
    static const char *const DAYS[] = {"Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"};
    static const char FIELDS[] = "YymdHMS";
    int year = now->tm_year + 1900;
    int numbers[] = {year, year % 100, now->tm_mon + 1, now->tm_mday, now->tm_hour, now->tm_min, now->tm_sec};
    const char *numeric = field ? strchr(FIELDS, field) : NULL;
    const char *name = field == 'b' || field == 'B' ? MONTHS[now->tm_mon] : DAYS[now->tm_wday];
    char text[16];
    if (numeric) snprintf(text, sizeof text, "%02d", numbers[numeric - FIELDS]);
    else snprintf(text, sizeof text, "%.*s", field == 'b' || field == 'a' ? 3 : 9, name);
    add_string(prompt, text);
}

static bool is_newline(int32_t character) { return character == '\n'; }

static Span stripped(Span text, const cJSON *what, Span (*strip)(Span, bool (*)(int32_t))) {
    if (is_string(what, "spaces")) return strip(text, is_python_space);
    return is_string(what, "newlines") ? strip(text, is_newline) : text;
}

static void add_part(Bytes *prompt, const cJSON *part, Span own, Span system, const struct tm *now) {
    if (cJSON_IsString(part)) {
        add_string(prompt, part->valuestring);
    } else if (member(part, "date")) {
        add_date(prompt, as_string(member(part, "date"), "")[0], now);
    } else {
        Span content = is_string(member(part, "content"), "own") ? own : system;
        content = stripped(content, member(part, "left"), strip_left);
        add_span(prompt, stripped(content, member(part, "right"), strip_right));
    }
}

static char lower(char letter) { return letter >= 'A' && letter <= 'Z' ? (char)(letter + 'a' - 'A') : letter; }

/* Whether a text holds a part, or a long part's beginning, in either case. */
static bool holds(Span text, Span part) {
    size_t length = part.length < COMPARED_BYTES ? part.length : COMPARED_BYTES;
    for (size_t start = 0; start + length <= text.length; start++) {
        size_t same = 0;
        while (same < length && lower(text.data[start + same]) == lower(part.data[same])) same++;
        if (same == length) return true;
    }
    return false;
}

static bool check_content(const cJSON *table, const Message *message, qsample_error *error) {
    Span content = span_of_bytes(&message->content);
    FOR_EACH(each, member(member(table, "refused_contents"), message->role)) {
        Span refused = span_of(as_string(each, ""));
        if (refused.length ? !holds(content, refused) : strip_left(content, is_python_space).length) continue;
        return refuse(
            error, QSAMPLE_UNSUPPORTED,
            "messages[%llu] %s%.80s%s, which the chat template treats in a way that the C library cannot follow",
            (unsigned long long)message->index, refused.length ? "holds \"" : "is blank", refused.data,
            refused.length ? "\"" : "");
    }
    return true;
}

static bool refuse_place(const cJSON *table, const char *place, const Message *message, const Message *previous,
                         qsample_error *error) {
    const char *words = as_string(member(member(table, "refusals"), place), NULL);
    if (words) return refuse(error, QSAMPLE_BAD_ARGUMENT, "%s", words);
    return refuse(error, QSAMPLE_UNSUPPORTED,
                  "the C library cannot follow the chat template for this order of roles: messages[%llu] has the role "
                  "%s, %s%s%s",
                  (unsigned long long)message->index, message->role, previous ? "after " : "and is the first",
                  previous ? previous->role : "", place[4] == '-' ? ", and is the last" : "");
}

bool add_turns(const cJSON *table, const Message *messages, size_t count, const struct tm *now, Bytes *prompt,
               qsample_error *error) {
    size_t first = messages[0].role[0] == 's', first_user = count, last_user = 0;
    for (size_t at = 0; at < count; at++) {
        if (!check_content(table, &messages[at], error)) return false;
        if (messages[at].role[0] != 'u') continue;
        first_user = first_user < at ? first_user : at;
        last_user = at;
    }
    for (size_t at = first; at <= count; at++) {
        char place[PLACE_BYTES] = {first ? 's' : '-', at == first ? '^' : messages[at - 1].role[0],
                                   at == count ? '$' : messages[at].role[0], first_user < at ? 'u' : '-',
                                   last_user > at ? 'u' : at + 1 < count ? '+' : '-'};
        const cJSON *row = member(member(table, "rows"), place);
        size_t named = at < count ? at : count - 1;
        if (!row) return refuse_place(table, place, &messages[named], named ? &messages[named - 1] : NULL, error);
        FOR_EACH(part, row) {
            add_part(prompt, part, span_of_bytes(&messages[named].content), span_of_bytes(&messages[0].content), now);
            if (prompt->length <= LONGEST_TEXT) continue;
            return refuse(error, QSAMPLE_TOO_LONG, "the conversation has over %d bytes", LONGEST_TEXT);
        }
    }
    return !prompt->has_failed || out_of_memory(error);
}
