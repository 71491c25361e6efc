/* A request's sampling parameters: the caller's, over the bundle's defaults, each checked as Python checks it. */
#pragma once

#include "bundle/bundle.h"

typedef enum {
    A_NUMBER,
    AN_INTEGER,
    A_BOOLEAN,
    TOKEN_IDS,
    STOP_STRINGS,
    WORDS,    /* each is a string, or a list of ids */
    BREAKERS, /* likewise */
    BIASES,   /* numbers, by token id */
    SETTINGS, /* numbers, by name */
    ONLY_IN_PYTHON
} Kind;

typedef struct {
    const char *name;
    Kind kind;
    double least, most;    /* of a number. For TOKEN_IDS, `most` is how many */
    double neutral;        /* or NaN */
    bool takes_default;    /* whether a manifest's default applies to it */
    const char *processor; /* the built-in processor that it belongs to, or NULL */
} Parameter;

typedef struct {
    cJSON *values; /* by name, in the form that they have in a manifest */
    uint64_t seed;
} Parameters;

/* `parameters` starts as zeros, and needs `free_parameters` even after a failure. */
bool read_parameters(Parameters *parameters, const qsample_setting *given, const Bundle *bundle, qsample_error *error);
void free_parameters(Parameters *parameters);

/* The parameters in turn, and then NULL. */
const Parameter *parameter_at(size_t index);
/* NULL if there is none. */
const Parameter *parameter_named(const char *name);
/* Refuse a value that its parameter does not take. */
bool check_parameter(const Parameter *parameter, const cJSON *value, int32_t vocab_size, qsample_error *error);

/* The value of a number or a boolean, or else the neutral one, or else NaN. */
double number_of(const Parameters *parameters, const char *name);
static inline const cJSON *value_of(const Parameters *parameters, const char *name) {
    return member(parameters->values, name);
}
/* Whether they switch a built-in processor on. */
bool is_in_use(const Parameters *parameters, const char *processor);
