/* A request: what it asks for, the tokens that it has drawn, and how far its reader has come. */
#pragma once

#include "bans.h"
#include "breakers.h"
#include "budget.h"
#include "model.h"
#include "output/output.h"

/* A piece, as it waits for the reader. */
typedef struct {
    int32_t id;
    float logprob;
    size_t text_end, reasoning_end;
} Drawn;

struct qsample_request {
    qsample_model *model;
    qsample_request *previous, *next;

    Parameters parameters;
    size_t prompt_length, max_length, candidate_count;
    Ids stop_ids;
    const char *stop[MAX_STOP_STRINGS];
    Bans bans;
    Breakers breakers;
    Budget budget;
    Output *output; /* or NULL, if the bundle takes only ids */

    Ids tokens;   /* prompt, then output */
    int32_t slot; /* or -1 */
    size_t reused;
    Bytes drawn, candidates; /* lists of Drawn, and of `candidate_count` qsample_candidate for each */
    Bytes text, reasoning;
    const char *finish_reason;
    qsample_error failure;

    /* The reader's own copies, which no step moves. */
    size_t pieces_read, tokens_read;
    Bytes text_read, reasoning_read;
    qsample_candidate candidates_read[TOP_LOGPROBS];
};

static inline bool has_ended(const qsample_request *request) { return request->finish_reason || request->failure.code; }

/* Check the parameters, and make the request for the prompt in its `tokens`. `turn` is NULL unless that is a chat's. */
bool prepare_request(qsample_request *request, const qsample_setting *given, const Turn *turn, qsample_error *error);
void free_request(qsample_request *request);

/* Refuse a parameter that would have an effect, if the back end has no input for it. */
bool check_inputs(const qsample_request *request, qsample_error *error);
/* Write what stays the same for all of a request's steps to its slot's inputs. */
bool write_parameters(const qsample_request *request, Rows *rows, qsample_error *error);
/* Write what depends on its tokens so far, for the step that draws the next. */
bool write_constraints(qsample_request *request, Rows *rows, qsample_error *error);

/* These three need the model's lock. A request that ends gives up its slot. */
void record_token(qsample_request *request, const Draw *draw);
void record_cancellation(qsample_request *request);
void record_failure(qsample_request *request, const qsample_error *failure);
