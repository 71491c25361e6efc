/* An activation of x, times a factor if there is one. Each of the two may be a run of columns of a wider value. */
#include "chain.h"

typedef struct {
    const Isa *isa;
    Gating gating;
    int x, factor;
    int64_t x_at, factor_at, width;
} Settings;

typedef struct {
    const Settings *settings;
    Value x, factor, out;
} Job;

static bool create(Chain *chain, Node *node, void *argument) {
    static const char *const NAMES[] = {
        [SILU] = "silu", [GELU_TANH] = "gelu_tanh", [GELU] = "gelu", [SIGMOID] = "sigmoid",
        [CLAMPED_SILU] = "clamped_silu", [TANH] = "tanh", [EXP] = "exp",
    };
    Settings *settings = argument;
    *settings = (Settings){
        .isa = isa_of(chain),
        .gating = {choice_attribute(node, "activation", NAMES, LENGTH(NAMES)), float_attribute(node, "alpha", 1),
                   float_attribute(node, "limit", 0)},
        .x = operand(chain, node, "x"),
        .factor = optional_operand(chain, node, "factor"),
        .x_at = int_attribute(node, "x_at", 0, MAX_SIZE, 0),
        .factor_at = int_attribute(node, "factor_at", 0, MAX_SIZE, 0),
        .width = int_attribute(node, "width", 1, MAX_SIZE, 1),
    };
    return settings->gating.gate != NO_GATE || fail(node, "activation is missing");
}

static void gate_row(const void *argument, int64_t row) {
    const Job *job = argument;
    const Settings *settings = job->settings;
    const float *factor = settings->factor < 0 ? NULL : row_of(&job->factor, row) + settings->factor_at;
    settings->isa->gate(settings->gating, row_of(&job->x, row) + settings->x_at, factor, settings->width,
                        row_of(&job->out, row));
}

static bool plan(Plan *plan, Node *node, const void *given, void *argument) {
    Job *job = argument;
    const Settings *settings = job->settings = given;
    if (!read_value(plan, node, settings->x, &job->x)) return false;
    if (job->x.width < settings->x_at + settings->width) return fail(node, "x is too narrow");
    if (settings->factor >= 0) {
        if (!read_value(plan, node, settings->factor, &job->factor)) return false;
        if (job->factor.rows != job->x.rows || job->factor.width < settings->factor_at + settings->width) {
            return fail(node, "factor is too narrow, or has other rows than x");
        }
    }
    add_phase(plan, (Phase){.work = gate_row, .job = job, .items = job->x.rows, .by_row = true});
    return make_result(plan, node, &job->x, settings->width, &job->out);
}

const Kind GATE = {"gate", sizeof(Settings), sizeof(Job), create, plan, NULL, true};
