/* Apply bundles' text tables. Each line of the input is a request in JSON, and gets one line of JSON in reply.
 *
 *   {"open": FOLDER}     {"tokenizer": ERROR, "chat": ERROR}, for the requests that follow
 *   {"text": HEX}        {"ids": [...], "error": ERROR}
 *   {"ids": [...]}       {"text": HEX, "tokens": [[HEX, is special, is a byte], ...]}
 *   {"messages": [...]}  {"ids": [...], "opening": HEX or null, "is_reasoning": true or false, "error": ERROR}
 *
 * An ERROR is null, or its code and its message in HEX. A request that the bundle does not take gets null. */
#include <stdio.h>
#include <stdlib.h>

#include "text/chat.h"

static Bundle bundle;
static Tokenizer *tokenizer;
static Chat *chat;

static void print_hex(const char *data, size_t length) {
    putchar('"');
    for (size_t at = 0; at < length; at++) printf("%02x", (unsigned char)data[at]);
    putchar('"');
}

static void print_error(const char *key, bool is_done, const qsample_error *error) {
    if (is_done != (error->code == QSAMPLE_OK)) abort();
    printf(is_done ? "\"%s\": null" : "\"%s\": [%d, ", key, error->code);
    if (is_done) return;
    print_hex(error->message, strlen(error->message));
    putchar(']');
}

static void print_ids(Ids *ids) {
    printf("\"ids\": [");
    for (size_t at = 0; at < ids->length; at++) printf(at ? ",%d" : "%d", ids->data[at]);
    printf("], ");
    free_ids(ids);
}

static void close_all(void) {
    close_chat(chat);
    close_tokenizer(tokenizer);
    close_bundle(&bundle);
    bundle = (Bundle){0};
}

static void open_all(const char *folder) {
    close_all();
    qsample_error error = {0};
    tokenizer = open_bundle(&bundle, folder, &error) ? open_tokenizer(&bundle, &error) : NULL;
    print_error("tokenizer", tokenizer, &error);
    chat = tokenizer ? open_chat(&bundle, tokenizer, &error) : NULL;
    printf(", ");
    print_error("chat", chat, &error);
}

static int digit(char hex) { return hex <= '9' ? hex - '0' : hex - 'a' + 10; }

static void encode(const char *hex) {
    size_t length = strlen(hex) / 2;
    char *text = malloc(length + !length); /* with nothing after it, so that a sanitizer sees a read past its end */
    for (size_t at = 0; at < length; at++) text[at] = (char)(digit(hex[2 * at]) * 16 + digit(hex[2 * at + 1]));
    qsample_error error = {0};
    Ids ids = {0};
    bool is_done = encode_prompt(tokenizer, (Span){text, length}, &ids, &error);
    print_ids(&ids);
    print_error("error", is_done, &error);
    free(text);
}

static void decode(const cJSON *list) {
    Ids ids = {0};
    Bytes text = {0};
    printf("\"tokens\": [");
    FOR_EACH(each, list) {
        Span bytes = token_bytes(tokenizer, each->valueint);
        printf(ids.length ? ",[" : "[");
        print_hex(bytes.data, bytes.length);
        printf(",%d,%d]", is_special(tokenizer, each->valueint), is_byte_token(tokenizer, each->valueint));
        add_id(&ids, each->valueint);
    }
    decode_ids(tokenizer, ids.data, ids.length, &text);
    printf("], \"text\": ");
    print_hex(text.data, text.length);
    free_ids(&ids);
    free_bytes(&text);
}

static void converse(const cJSON *list) {
    qsample_message *messages = calloc((size_t)cJSON_GetArraySize(list), sizeof *messages);
    size_t count = 0;
    FOR_EACH(each, list) {
        messages[count++] = (qsample_message){member(each, "role")->valuestring, member(each, "content")->valuestring};
    }
    qsample_error error = {0};
    Ids ids = {0};
    Turn turn = {0};
    bool is_done = encode_messages(chat, messages, count, &ids, &turn, &error);
    print_ids(&ids);
    printf("\"is_reasoning\": %s, \"opening\": ", turn.is_reasoning ? "true" : "false");
    if (turn.reasoning) print_hex(turn.reasoning->opening, strlen(turn.reasoning->opening));
    printf(turn.reasoning ? ", " : "null, ");
    print_error("error", is_done, &error);
    free(messages);
}

static void answer(const cJSON *request) {
    const cJSON *value = request->child;
    bool opens = member(request, "open"), converses = member(request, "messages");
    if (!opens && !(converses ? !!chat : !!tokenizer)) {
        puts("null");
        return;
    }
    putchar('{');
    if (opens) open_all(value->valuestring);
    else if (converses) converse(value);
    else if (member(request, "text")) encode(value->valuestring);
    else decode(value);
    puts("}");
}

int main(void) {
    Bytes line = {0};
    for (char part[4096]; fgets(part, sizeof part, stdin);) {
        add_string(&line, part);
        if (line.data[line.length - 1] != '\n') continue;
        cJSON *request = cJSON_Parse(line.data);
        answer(request);
        cJSON_Delete(request);
        cut_bytes(&line, 0);
    }
    free_bytes(&line);
    close_all();
    return 0;
}
