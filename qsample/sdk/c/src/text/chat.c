#include "chat.h"

#include <stdlib.h>

#include "encoding.h"
#include "guarding.h"
#include "turns.h"

#define CHAT_TABLE "chat_table.json"
#define NO_MESSAGES "this bundle takes no messages"
enum { MOST_ANSWERS = 32, MOST_PROBES = 8, MOST_PROBE_MESSAGES = 8, LONGEST_PROBE = 1024 };

struct Chat {
    const Tokenizer *tokenizer;
    cJSON *table;
    int32_t bos;               /* the id that a prompt must begin with, or -1 */
    ReasoningFormat reasoning; /* all zeros if there is none */
    const char *answers[MOST_ANSWERS];
};

static bool says(const Chat *chat, const char *key) { return cJSON_IsTrue(member(chat->table, key)); }
static bool is_system(const qsample_message *message) { return !strcmp(message->role, "system"); }

/* Guard each content, and join the system messages as far as the template needs that to show them all.
 * Returns the number of `prepared`. */
static size_t prepare(const Chat *chat, const qsample_message *messages, size_t count, Message *prepared) {
    size_t leading = 0, systems = 0;
    while (leading < count && is_system(&messages[leading])) leading++;
    for (size_t at = 0; at < count; at++) systems += is_system(&messages[at]);
    bool joins_later = systems > leading && says(chat, "joins_later_systems");
    bool joins = joins_later || (leading > 1 && says(chat, "joins_leading_systems"));

    Bytes joined = {0};
    size_t kept = joins;
    for (size_t at = 0; at < count; at++) {
        if (joins && is_system(&messages[at]) && (at < leading || joins_later)) {
            add_string(&joined, prepared[0].role ? "\n\n" : "");
            add_string(&joined, messages[at].content);
            if (!prepared[0].role) prepared[0] = (Message){.role = "system", .index = at};
            continue;
        }
        prepared[kept] = (Message){.role = messages[at].role, .index = at};
        add_guarded(chat->tokenizer, span_of(messages[at].content), &prepared[kept++].content);
    }
    if (joins) add_guarded(chat->tokenizer, span_of_bytes(&joined), &prepared[0].content);
    prepared[0].content.has_failed |= joined.has_failed;
    free_bytes(&joined);
    return kept;
}

static bool add_prompt(const Chat *chat, const qsample_message *messages, size_t count, const struct tm *now,
                       Bytes *guarded, qsample_error *error) {
    for (size_t at = 0; at < count; at++) {
        const char *role = messages[at].role;
        if (!strcmp(role, "system") || !strcmp(role, "user") || !strcmp(role, "assistant")) continue;
        return refuse(error, QSAMPLE_BAD_ARGUMENT, "messages[%llu].role must be system, user or assistant, got %.40s",
                      (unsigned long long)at, role);
    }
    Message *prepared = new_zeros(count, sizeof *prepared, error);
    if (!prepared) return false;
    count = prepare(chat, messages, count, prepared);
    bool has_failed = false;
    for (size_t at = 0; at < count; at++) has_failed |= prepared[at].content.has_failed;
    bool is_done = has_failed ? out_of_memory(error) : add_turns(chat->table, prepared, count, now, guarded, error);
    for (size_t at = 0; at < count; at++) free_bytes(&prepared[at].content);
    free(prepared);
    return is_done;
}

static Turn turn_after(const Chat *chat, Span prompt) {
    const ReasoningFormat *reasoning = &chat->reasoning;
    if (!reasoning->opening) return (Turn){0};
    prompt = strip_right(prompt, is_python_space);
    for (size_t at = 0; at < reasoning->answer_count; at++) {
        if (ends_with(prompt, span_of(reasoning->answers[at]))) return (Turn){0};
    }
    return (Turn){reasoning, ends_with(prompt, span_of(reasoning->opening))};
}

static bool encode_at(const Chat *chat, const qsample_message *messages, size_t count, const struct tm *now, Ids *ids,
                      Turn *turn, qsample_error *error) {
    Bytes guarded = {0}, text = {0};
    Ids marks = {0};
    bool is_done = add_prompt(chat, messages, count, now, &guarded, error);
    bool spells_tokens = is_done && reveal(chat->tokenizer, span_of_bytes(&guarded), &text, &marks);
    if (text.has_failed || marks.has_failed) {
        is_done = out_of_memory(error);
    } else if (spells_tokens && !says(chat, "takes_spelled_tokens")) {
        is_done =
            refuse(error, QSAMPLE_UNSUPPORTED,
                   "a message spells a special token, which the C library cannot keep as text with this tokenizer");
    }
    is_done =
        is_done && encode_marked(chat->tokenizer, span_of_bytes(&text), spells_tokens ? &marks : NULL, ids, error);
    *turn = turn_after(chat, span_of_bytes(&text));
    free_bytes(&guarded);
    free_bytes(&text);
    free_ids(&marks);
    return is_done;
}

static bool local_time(struct tm *now) {
    time_t seconds = time(NULL);
#ifdef _WIN32
    return !localtime_s(now, &seconds);
#else
    return localtime_r(&seconds, now);
#endif
}

bool encode_messages(const Chat *chat, const qsample_message *messages, size_t count, Ids *ids, Turn *turn,
                     qsample_error *error) {
    struct tm now;
    if (!local_time(&now)) return refuse(error, QSAMPLE_UNSUPPORTED, "cannot read today's date");
    Ids own = {0};
    bool is_done = encode_at(chat, messages, count, &now, &own, turn, error);
    if (is_done && chat->bos >= 0 && !(own.length && own.data[0] == chat->bos)) add_id(ids, chat->bos);
    if (is_done) add_ids(ids, own.data, own.length);
    free_ids(&own);
    return is_done && (!ids->has_failed || out_of_memory(error));
}

static bool read_marker(const cJSON *json, const char **marker) {
    Span text;
    bool is_valid = read_text(json, &text) && text.length <= LONGEST_TOKEN;
    *marker = text.data;
    return is_valid;
}

static bool read_reasoning(Chat *chat, const cJSON *json) {
    ReasoningFormat *format = &chat->reasoning;
    if (!json) return true;
    format->answers = chat->answers;
    FOR_EACH(answer, member(json, "answers")) {
        if (format->answer_count == MOST_ANSWERS || !read_marker(answer, &chat->answers[format->answer_count])) {
            return false;
        }
        if (!*chat->answers[format->answer_count++]) return false;
    }
    return read_marker(member(json, "opening"), &format->opening) && *format->opening &&
           read_marker(member(json, "closing"), &format->closing) && *format->closing &&
           read_marker(member(json, "preamble"), &format->preamble);
}

/* Repeat a conversation that the export rendered with the real template, at a time that it chose. */
static bool passes(const Chat *chat, const cJSON *probe, qsample_error *error) {
    const cJSON *time = member(chat->table, "probe_time"); /* as Python's `timetuple` */
    static const int LEAST[] = {1900, 1, 1, 0, 0, 0, 0}, MOST[] = {9999, 12, 31, 23, 59, 59, 6};
    int at[7];
    for (int field = 0; field < 7; field++) {
        at[field] = (int)as_integer(cJSON_GetArrayItem(time, field), LEAST[field], MOST[field], LEAST[field]);
    }
    struct tm now = {.tm_year = at[0] - 1900, .tm_mon = at[1] - 1, .tm_mday = at[2], .tm_hour = at[3],
                     .tm_min = at[4], .tm_sec = at[5], .tm_wday = (at[6] + 1) % 7};

    qsample_message messages[MOST_PROBE_MESSAGES];
    size_t count = 0;
    FOR_EACH(message, member(probe, "messages")) {
        Span content;
        if (count == MOST_PROBE_MESSAGES || !read_text(member(message, "content"), &content)) return false;
        if (content.length > LONGEST_PROBE) return false;
        messages[count++] = (qsample_message){as_string(member(message, "role"), ""), content.data};
    }
    Ids ids = {0};
    Turn turn;
    bool is_right =
        count && encode_at(chat, messages, count, &now, &ids, &turn, error) && are_ids(&ids, member(probe, "ids"));
    free_ids(&ids);
    return is_right;
}

static bool read_chat(Chat *chat, Bundle *bundle, qsample_error *error) {
    chat->table = read_table(bundle, CHAT_TABLE, "chat_template.jinja", NO_MESSAGES, error);
    if (!chat->table) return false;
    const cJSON *probes = member(chat->table, "probes");
    const cJSON *bos = member(member(bundle->manifest, "generation"), "chat_bos");
    chat->bos = (int32_t)as_integer(bos, 0, bundle->vocab_size - 1, -1);
    if (bos && chat->bos < 0) return damaged(bundle, error, "chat_bos is outside the vocabulary");
    if (!are_turns_valid(chat->table) || !read_reasoning(chat, member(chat->table, "reasoning")) ||
        cJSON_GetArraySize(probes) > MOST_PROBES) {
        return damaged(bundle, error, CHAT_TABLE " is not a table of turns");
    }
    FOR_EACH(probe, probes) {
        qsample_error reason = {0};
        if (passes(chat, probe, &reason)) continue;
        if (reason.code == QSAMPLE_OUT_OF_MEMORY) return out_of_memory(error);
        return refuse(error, QSAMPLE_UNSUPPORTED, NO_MESSAGES ", since this build does not repeat the probes in %s",
                      CHAT_TABLE);
    }
    return true;
}

Chat *open_chat(Bundle *bundle, const Tokenizer *tokenizer, qsample_error *error) {
    Chat *chat = new_zeros(1, sizeof *chat, error);
    if (!chat) return NULL;
    chat->tokenizer = tokenizer;
    if (read_chat(chat, bundle, error)) return chat;
    close_chat(chat);
    return NULL;
}

void close_chat(Chat *chat) {
    if (chat) cJSON_Delete(chat->table);
    free(chat);
}
