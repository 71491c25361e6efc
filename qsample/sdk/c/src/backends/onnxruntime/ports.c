#include "ports.h"

#include <stdlib.h>

enum { MOST_PORTS = 4096 };

static const struct {
    const char *name;
    ONNXTensorElementDataType type;
    size_t bytes;
} TYPES[] = {
    {"bool", ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL, 1},       {"int32", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, 4},
    {"float32", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, 4},   {"float16", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, 2},
    {"bfloat16", ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, 2},
};
enum { TYPE_COUNT = sizeof TYPES / sizeof *TYPES };

/* In the order of BATCH to MASKS. */
static const char *const DYNAMIC_AXES[] = {
    "batch_size", "sequence_length", "sampled_positions", "num_stop_tokens", "num_biases", "num_masks",
};

bool bad_port(const Bundle *bundle, const char *name, const char *problem, qsample_error *error) {
    return damaged(bundle, error, "qsample.json: the port %.60s %s", name, problem);
}

/* 0 if it is neither a size nor the name of a dynamic axis. */
static int64_t read_axis(const cJSON *axis) {
    for (int index = 0; index < -MASKS; index++) {
        if (is_string(axis, DYNAMIC_AXES[index])) return BATCH - index;
    }
    return as_integer(axis, 1, INT32_MAX, 0);
}

static bool read_port(Port *port, const Bundle *bundle, const cJSON *entry, bool is_widened, qsample_error *error) {
    *port = (Port){.name = as_string(member(entry, "name"), ""), .entry = entry, .owner = port};
    port->output = as_string(member(entry, "output"), NULL);
    for (int index = 0; index < TYPE_COUNT; index++) {
        if (!is_string(member(entry, "dtype"), TYPES[index].name)) continue;
        port->type = is_widened && TYPES[index].bytes == 2 ? ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT : TYPES[index].type;
    }
    if (!port->type) return bad_port(bundle, port->name, "has an unknown type", error);
    FOR_EACH(axis, member(entry, "shape")) {
        if (port->rank == MAX_AXES || !(port->axes[port->rank++] = read_axis(axis))) {
            return bad_port(bundle, port->name, "has an unknown axis", error);
        }
    }
    return port->rank >= 2 || bad_port(bundle, port->name, "has too few axes", error);
}

static bool read_ports(Ports *ports, const Bundle *bundle, const cJSON *first, const cJSON *second, bool is_widened,
                       qsample_error *error) {
    int count = cJSON_GetArraySize(first) + cJSON_GetArraySize(second);
    if (count > MOST_PORTS) return damaged(bundle, error, "qsample.json: a signature has too many ports");
    if (!(ports->data = new_zeros(count, sizeof(Port), error))) return false;
    const cJSON *lists[] = {first, second};
    for (int index = 0; index < 2; index++) {
        FOR_EACH(entry, lists[index]) {
            Port *port = &ports->data[ports->count];
            if (!read_port(port, bundle, entry, is_widened, error)) return false;
            if (port_named(*ports, port->name)) return bad_port(bundle, port->name, "is listed twice", error);
            ports->count++;
        }
    }
    return true;
}

bool read_signature(Signature *signature, const Bundle *bundle, const cJSON *listed, bool is_widened,
                    qsample_error *error) {
    return read_ports(&signature->inputs, bundle, member(listed, "inputs"), NULL, is_widened, error) &&
           read_ports(&signature->state, bundle, member(listed, "state"), NULL, is_widened, error) &&
           read_ports(&signature->outputs, bundle, member(listed, "outputs"), member(listed, "handover"), false, error);
}

void close_signature(Signature *signature, const Memory *memory) {
    Ports lists[] = {signature->inputs, signature->state, signature->outputs};
    for (int index = 0; index < 3; index++) {
        FOR_PORTS(port, lists[index]) {
            close_buffer(memory, &port->buffer);
            close_buffer(memory, &port->spare);
        }
        free(lists[index].data);
    }
}

Port *port_named(Ports ports, const char *name) {
    FOR_PORTS(port, ports) {
        if (!strcmp(port->name, name)) return port;
    }
    return NULL;
}

bool is_dynamic(const Port *port) {
    for (int axis = 0; axis < port->rank; axis++) {
        if (port->axes[axis] < 0) return true;
    }
    return false;
}

bool are_alike(const Port *port, const Port *other) {
    return port->type == other->type && !memcmp(port->axes, other->axes, sizeof port->axes);
}

void shape_in_run(const Port *port, Run run, int64_t shape[MAX_AXES]) {
    int64_t sizes[] = {run.rows, run.width, 1, run.stops, run.biases, run.masks};
    for (int axis = 0; axis < port->rank; axis++) {
        shape[axis] = port->axes[axis] > 0 ? port->axes[axis] : sizes[BATCH - port->axes[axis]];
    }
}

static size_t bytes_from_axis(const Port *port, Run run, int first) {
    int64_t shape[MAX_AXES];
    shape_in_run(port, run, shape);
    size_t bytes = 0;
    for (int index = 0; index < TYPE_COUNT; index++) bytes += TYPES[index].type == port->type ? TYPES[index].bytes : 0;
    for (int axis = first; axis < port->rank; axis++) {
        if (__builtin_mul_overflow(bytes, shape[axis], &bytes) || bytes > MOST_BYTES) return MOST_BYTES;
    }
    return bytes;
}

size_t row_bytes(const Port *port, Run run) { return bytes_from_axis(port, run, 1); }
size_t bytes_in_run(const Port *port, Run run) { return bytes_from_axis(port, run, 0); }
