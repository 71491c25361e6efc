"""The operations that keep state between steps: attention, and a hybrid's convolution and scan."""

from qsample.backends.native_cuda.launches import (
    Argument,
    Buffer,
    Call,
    Constant,
    Launch,
    Pointer,
    divide_up,
    power_of_two,
)
from qsample.backends.native_cuda.schedule import TOKENS, Operation, Schedule, Value
from qsample.backends.native_cuda.weights import TYPES
from qsample.kernels import GROUP, SEGMENT

QUERIES = 8  # of one block
FULL_GRID = 512  # blocks. With fewer, several share the segments of each query
MOST_PARTIAL_BYTES = 1 << 28
ENTRY_BYTES = 12  # of a table of pages
THREADS = 128


def attention(schedule: Schedule, operation: Operation, at: int) -> Value:
    """`at` is the operation's place in the program."""
    model, bucket = schedule.model, schedule.bucket
    while "writer" in (owner := model.program.operations[at]):
        at = int(owner["writer"]) - len(model.program.inputs)
    group, first_block = model.layout.places[at]
    blocks, block_bytes = model.layout.shapes[group]
    heads, kv_heads, size = (int(operation.get(name, 1)) for name in ("heads", "kv_heads", "size"))
    sharing, window = heads // kv_heads, int(operation.get("window", 0))
    members = min(sharing, QUERIES)
    tile = 1 if bucket.is_decoding else QUERIES // members

    constants: dict[str, Constant] = {"heads": heads, "kv_heads": kv_heads, "size": size, "page_blocks": blocks}
    constants["Item"] = TYPES[model.layout.cache_type]
    arguments: dict[str, Argument] = {"step": model.step}
    for name in ("query", "key", "value"):
        given = _of_tokens(schedule, operation, name)
        constants |= {
            f"{name}_width": given.width if given else 0,
            f"{name}_epsilon": float(operation.get(f"{name}_epsilon", 0)),
        }
        arguments |= {name: given and given.start, f"{name}_norm": schedule.vector(operation.get(f"{name}_norm"))}
    angles = _of_tokens(schedule, operation, "angles")
    constants |= {"angles_width": angles.width if angles else 0, "pairs": angles.width // 2 if angles else 0}
    segments = model.tables[group].row_bytes // ENTRY_BYTES
    arguments |= {"angles": angles and angles.start, "sinks": schedule.vector(operation.get("sinks"))}
    arguments |= {"pages": Pointer(model.pages[group], first_block * block_bytes), "table": model.tables[group]}
    arguments["segments"] = segments

    writes = "key" in operation and bucket.is_decoding and sharing <= QUERIES
    if "key" in operation and not writes:
        threads = min(256, 2 * GROUP * power_of_two(max(2, kv_heads)))
        schedule.add(Launch([Call("write_caches", constants, arguments)], (bucket.tokens, 1), threads))

    grid = bucket.tokens * kv_heads * divide_up(sharing, members)
    remaining = None if bucket.is_decoding else _of_tokens(schedule, operation, "remaining")
    room = min(segments, (window + (bucket.tokens if remaining else tile)) // SEGMENT + 2) if window else segments
    partial_bytes = grid * room * members * tile * 4 * (2 + size)
    splits = min(room, FULL_GRID // grid) if grid < FULL_GRID and partial_bytes <= MOST_PARTIAL_BYTES else 1
    result = schedule.next_result(heads * size, TOKENS)
    constants = constants | {"window": window, "chunked": int(operation.get("chunked", 0)), "writes": writes}
    constants |= {"scale": float(operation.get("scale", 1)), "softcap": float(operation.get("softcap", 0))}
    constants |= {"members": members, "tile": tile, "across": min(SEGMENT, power_of_two(size))}
    constants["sees_ahead"] = remaining is not None
    arguments = arguments | {"partials": Buffer.scratch(1, partial_bytes) if splits > 1 else 0, "room": room}
    arguments |= {"arrivals": model.arrivals, "remaining": remaining and remaining.start, "out": result.buffer}
    schedule.add(Launch([Call("attend", constants, arguments)], (grid, splits), SEGMENT))
    return result


def convolve(schedule: Schedule, operation: Operation) -> Value:
    taps, channels = schedule.array(operation["taps"]).shape
    operands = {name: _of_tokens(schedule, operation, name) for name in ("x", "before", "after")}
    constants = {f"{name}_width": each.width if each else 0 for name, each in operands.items()}
    arguments: dict[str, Argument] = {name: each and each.start for name, each in operands.items()}
    arguments |= {name: schedule.vector(operation.get(name)) for name in ("taps", "bias")}
    return _by_run(schedule, operation, constants | {"taps": taps, "channels": channels}, arguments, channels)


def recur(schedule: Schedule, operation: Operation) -> Value:
    _, (heads, key_size, value_size) = _state(schedule, operation)
    operands = {name: _of_tokens(schedule, operation, name) for name in ("query", "key", "value", "decay", "rate")}
    constants = {"heads": heads, "key_size": key_size, "value_size": value_size}
    constants["key_width"] = schedule.value(operation["key"]).width
    arguments: dict[str, Argument] = {name: each and each.buffer for name, each in operands.items()}
    return _by_run(schedule, operation, constants, arguments, heads * value_size)


def _by_run(
    schedule: Schedule, operation: Operation, constants: dict[str, int], operands: dict[str, Argument], width: int
) -> Value:
    result = schedule.next_result(width, TOKENS)
    arguments = {"step": schedule.model.step, **operands, "state": _state(schedule, operation)[0], "out": result.buffer}
    grid = schedule.bucket.runs, divide_up(width, THREADS)
    schedule.add(Launch([Call(operation["kind"], constants, arguments)], grid, THREADS))
    return result


def _state(schedule: Schedule, operation: Operation) -> tuple[Buffer, tuple[int, ...]]:
    return schedule.model.state[schedule.model.program.inputs[int(operation["state"])].name]


def _of_tokens(schedule: Schedule, operation: Operation, name: str) -> Value | None:
    if name not in operation:
        return None
    if (value := schedule.columns(operation, name)).rows != TOKENS:
        raise ValueError(f"{name} needs a row for each token")
    return value
