/* Messages to token ids, by the table of turns that the export compiled from a bundle's chat template.
 *
 * Once it is open a chat never changes, so any number of threads may use it at once. */
#pragma once

#include "tokenizer.h"

typedef struct Chat Chat;

/* How a model marks the reasoning before its answer. Its strings last as long as the chat. */
typedef struct {
    const char *opening, *closing;
    const char *const *answers; /* if a reply is several messages, each with a header: the headers of the answer */
    size_t answer_count;
    const char *preamble; /* the header of other text that is shown before the answer, or "" */
} ReasoningFormat;

/* What may follow a conversation's prompt. */
typedef struct {
    const ReasoningFormat *reasoning; /* or NULL, if the reply can have none */
    bool is_reasoning;                /* whether the prompt ends inside the reasoning */
} Turn;

/* If the bundle takes no messages, this fails with QSAMPLE_UNSUPPORTED, and the message says why. */
Chat *open_chat(Bundle *bundle, const Tokenizer *tokenizer, qsample_error *error);
void close_chat(Chat *chat);

/* Append a conversation's prompt to `ids`. There is at least one message, and every role and content is valid UTF-8. */
bool encode_messages(const Chat *chat, const qsample_message *messages, size_t count, Ids *ids, Turn *turn,
                     qsample_error *error);
