/* Submit what qsample-run's --prompt or --input asks for. Anything wrong with it ends the program. */
#pragma once

#include "flags.h"

typedef struct {
    qsample_request *request;
    size_t line; /* of the file, or 0 */
    bool has_logprobs;
} Job;

typedef struct {
    Job *items;
    size_t count;
} Jobs;

Jobs submit_prompts(qsample_model *model, const Flags *flags);
