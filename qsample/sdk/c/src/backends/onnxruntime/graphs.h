/* The back end's own state, which its files share. */
#pragma once

#include "backends/backend.h"
#include "session.h"

enum { MAX_SHAPES = 64 };
enum { TOKENS, STATUS, TOKEN_LOGPROBS, TOP_IDS, TOP_VALUES, RESULT_COUNT }; /* the outputs that make a draw */

/* A decode run that has occurred, and may be captured. */
typedef struct {
    Run run;
    int count;
    OrtRunOptions *options; /* once it is captured */
} Recurring;

/* A slot, in the run that is being made. */
typedef struct {
    int32_t position;
    const Chunk *chunk; /* NULL if the slot is idle in this run */
} Seat;

typedef struct {
    Backend backend;
    const Bundle *bundle;
    Host host;
    Memory memory;
    Graph step, decode, dense;
    Port *results[RESULT_COUNT], *dense_results[RESULT_COUNT];

    Run largest;
    int32_t prefill_width; /* the step's static sequence length, or 0 */
    int32_t decode_width;  /* the length that a run of single tokens is padded to */
    int32_t start_multiple, end_multiple; /* a run starts and ends at multiples of these, or at the last slot */
    Seat *seats;

    OrtRunOptions *uncaptured;
    Recurring recurring[MAX_SHAPES];
} Graphs;

/* layout.c: check the graphs' signatures, and find each port's source or owner. This opens the rows. */
bool plan_ports(Graphs *graphs, Options options, qsample_error *error);
/* layout.c: give the ports their memory, once the graphs are known to have them. */
bool allocate_ports(Graphs *graphs, qsample_error *error);
bool is_history(const Port *port);

/* inputs.c: write a run's inputs, from the rows and the seats. */
OrtStatus *write_inputs(Graphs *graphs, Graph *graph, Run run);

/* runs.c: the back end's `step`. */
bool step_graphs(Backend *backend, const Chunk *chunks, int count, Draw *draws, qsample_error *error);
/* launch.c: run one graph, and keep the state that it leaves. */
OrtStatus *launch(Graphs *graphs, Graph *graph, Run run);
