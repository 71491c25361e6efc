/* qsample: run an exported language model from C, with text in and text out.
 *
 * Open a bundle, submit requests, and read each one's pieces. The model runs on whichever thread is waiting in
 * qsample_read, and each step serves all the open requests together. Any thread may call any function, as long as no
 * two read the same request at once, and nothing uses a request or a model while it is released or closed.
 *
 * All text is UTF-8, paths included. A function that can fail returns a code, and describes the failure in `error`
 * unless that is NULL. */
#ifndef QSAMPLE_H
#define QSAMPLE_H

#include <stddef.h>
#include <stdint.h>

#ifdef QSAMPLE_BUILDING_SHARED /* never on Windows, where qsample.def lists the exports */
#define QSAMPLE_API __attribute__((visibility("default")))
#else
#define QSAMPLE_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    QSAMPLE_OK = 0,
    QSAMPLE_BAD_ARGUMENT = 1,     /* a setting, a prompt or a message is not valid */
    QSAMPLE_TOO_LONG = 2,         /* the prompt does not fit in the context */
    QSAMPLE_BAD_BUNDLE = 3,       /* a file is missing, damaged or edited */
    QSAMPLE_UNSUPPORTED = 4,      /* this build cannot do what the bundle or the request needs */
    QSAMPLE_OUT_OF_MEMORY = 5,
    QSAMPLE_SELF_TEST_FAILED = 6, /* the runtime or the device samples wrongly */
    QSAMPLE_RUN_FAILED = 7        /* a step failed, or left a request with no token to draw */
} qsample_code;

typedef struct {
    qsample_code code;
    char message[512];
} qsample_error;

/* An option of a model, or a sampling parameter of a request. It has the name that it has in Python, and the value
 * that it has on the command line, as in {"temperature", "0.8"}. To give a list, repeat the name, and for an
 * empty list give "". A setting whose value is NULL is ignored.
 * An array of settings ends with {NULL, NULL}. A function takes NULL for no settings. */
typedef struct {
    const char *name, *value;
} qsample_setting;

typedef struct {
    const char *role; /* "system", "user" or "assistant" */
    const char *content;
} qsample_message;

typedef struct {
    int32_t id;
    float logprob;
} qsample_candidate;

/* What one token adds to a request's output. Its pointers are valid until the request is read again or released. */
typedef struct {
    const char *text;      /* whole characters, perhaps none, and then a zero byte */
    size_t text_length;    /* in bytes */
    const char *reasoning; /* likewise, of the reasoning that some models write before a chat's answer */
    size_t reasoning_length;
    int32_t id;            /* the token, or -1 in the last piece of a request that was cancelled */
    float logprob;         /* this and `candidates` need the parameter `logprobs` */
    const qsample_candidate *candidates; /* the likeliest tokens, best first */
    size_t candidate_count;
    const char *finish_reason; /* NULL until the last piece, and then "stop", "length" or "cancelled" */
} qsample_piece;

typedef struct {
    uint64_t seed;         /* the one that was given, or else the one that was chosen */
    int32_t prompt_tokens;
    int32_t cached_tokens; /* how many of those were in the cache already, once the request has begun */
    int32_t output_tokens; /* how many have been read */
    const char *text;      /* all the text that has been read. It is valid for as long as a piece is */
} qsample_progress;

typedef struct {
    const char *backend;  /* what runs the model, such as "native" */
    int32_t max_context;  /* the most tokens of a prompt and its output together */
    int32_t vocab_size;
    int32_t slots;        /* how many requests run at once. Others wait for a slot */
    int32_t takes_text;   /* 0 if it takes and gives only ids. Submitting text then fails with the reason */
    int32_t takes_messages;
} qsample_details;

typedef struct qsample_model qsample_model;
typedef struct qsample_request qsample_request;

/* Open the bundle in a folder, verify the files that it reads, and run its self-test. */
QSAMPLE_API qsample_code qsample_open(const char *bundle, const qsample_setting *options, qsample_model **model,
                                      qsample_error *error);
QSAMPLE_API qsample_details qsample_describe(const qsample_model *model);
/* Free a model, and any of its requests that have not been released. NULL is allowed. */
QSAMPLE_API void qsample_close(qsample_model *model);

/* Continue a text. It gets a BOS token if the model uses one, and a special token that it spells is recognised. */
QSAMPLE_API qsample_code qsample_submit_text(qsample_model *model, const char *text, const qsample_setting *parameters,
                                             qsample_request **request, qsample_error *error);
/* Answer a conversation, through the model's chat template. A special token that a message spells stays text. */
QSAMPLE_API qsample_code qsample_submit_messages(qsample_model *model, const qsample_message *messages, size_t count,
                                                 const qsample_setting *parameters, qsample_request **request,
                                                 qsample_error *error);
QSAMPLE_API qsample_code qsample_submit_ids(qsample_model *model, const int32_t *ids, size_t count,
                                            const qsample_setting *parameters, qsample_request **request,
                                            qsample_error *error);

/* Wait for a request's next piece. After the last one, a piece is empty and repeats the `finish_reason`. */
QSAMPLE_API qsample_code qsample_read(qsample_request *request, qsample_piece *piece, qsample_error *error);
/* Call this from the thread that reads the request. */
QSAMPLE_API qsample_progress qsample_get_progress(const qsample_request *request);
/* End a request, even while another thread reads it. Pieces that are ready can still be read, and a last one follows.
 */
QSAMPLE_API void qsample_cancel(qsample_request *request);
/* Free a request, and cancel it if it has not finished. NULL is allowed. */
QSAMPLE_API void qsample_release(qsample_request *request);

#ifdef __cplusplus
}
#endif

#endif
