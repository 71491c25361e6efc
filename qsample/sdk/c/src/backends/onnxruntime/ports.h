/* A graph's inputs, state and outputs, as the manifest lists them, and their shapes in a run. */
#pragma once

#include "backends/rows.h"
#include "memory.h"

enum { MAX_AXES = 6 };
/* In place of a size: the axes that are dynamic. */
enum { BATCH = -1, SEQUENCE = -2, POSITIONS = -3, STOPS = -4, BIASES = -5, MASKS = -6 };

/* One run of a graph: a range of slots, and the sizes of the dynamic axes. It has no drafts, so POSITIONS is 1. */
typedef struct {
    int32_t first, rows, width, stops, biases, masks;
} Run;

/* Where an input's values come from. */
typedef enum {
    FROM_COLUMN,
    FROM_STEP, /* an output of the step, which a dense graph reads where it lies */
    ALL_ZEROS, /* drafts and images, of which there are none */
    INPUT_IDS,
    START_POSITION,
    NUM_TOKENS,
    RESET,
    TOKEN_MASKS,
    MASK_INDEX,
    ROUNDED_TOP_P, /* for a graph that holds it in float16 */
} Source;

typedef struct Port Port;
struct Port {
    const char *name;
    ONNXTensorElementDataType type;
    int rank;
    int64_t axes[MAX_AXES];
    const cJSON *entry;   /* in the manifest */
    const char *output;   /* of state: the output that becomes this input, or NULL if the graph only reads it */
    Source source;        /* of an input */
    const Column *column; /* of an input that has one */
    Port *owner;          /* the port that has this one's memory: itself, or one of the step graph's */
    Buffer buffer;
    Buffer spare; /* of state whose output cannot share its buffer */
};

typedef struct {
    Port *data;
    int count;
} Ports;

#define FOR_PORTS(port, ports) for (Port *port = (ports).data; port != (ports).data + (ports).count; port++)

/* `outputs` include those that are handed over to a dense graph. */
typedef struct {
    Ports inputs, state, outputs;
} Signature;

/* `signature` starts as zeros, and needs `close_signature` even after a failure. */
bool read_signature(Signature *signature, const Bundle *bundle, const cJSON *listed, bool is_widened,
                    qsample_error *error);
void close_signature(Signature *signature, const Memory *memory);
/* Refuse the bundle, with a message that names a port. Returns false. */
bool bad_port(const Bundle *bundle, const char *name, const char *problem, qsample_error *error);

/* NULL if there is none. */
Port *port_named(Ports ports, const char *name);
bool is_dynamic(const Port *port);
bool are_alike(const Port *port, const Port *other);
void shape_in_run(const Port *port, Run run, int64_t shape[MAX_AXES]);
/* The size of one index of the first axis, and of the whole tensor. Either stops growing at MOST_BYTES. */
size_t row_bytes(const Port *port, Run run);
size_t bytes_in_run(const Port *port, Run run);
