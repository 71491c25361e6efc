"""The operations that work on one row at a time, as calls of kernels/cuda/rows.cuh and choices.cuh."""

from collections.abc import Callable

import numpy as np

from qsample.backends.native_cuda.launches import Argument, Constant, Member, Pointer
from qsample.backends.native_cuda.schedule import PICKS, TOKENS, Operation, Schedule, Value

_OPERANDS = {"where": 3, "root": 1, "floor": 1, "truncate": 1, "magnitude": 1, "sign": 1}  # of a `map`, if not 2


def parts_of(operation: Operation) -> int:
    return int(operation.get("parts", 1))


def _of_step(schedule: Schedule, operation: Operation) -> Value:
    operands = {"step": schedule.model.step, "latest": schedule.model.latest}
    return schedule.by_row(operation["kind"], {}, operands, 1, rows=TOKENS)


def _pick(schedule: Schedule, operation: Operation) -> Value:
    x = schedule.value(operation["x"])
    if x.rows != TOKENS:
        raise ValueError("a pick needs a row for each token")
    operands: dict[str, Argument] = {"step": schedule.model.step, "all": Pointer(x.buffer)}
    return schedule.by_row("pick", {"width": x.width}, operands, x.width, rows=PICKS, after=x.made_in)


def _lookup(schedule: Schedule, operation: Operation) -> Value:
    x, table = schedule.value(operation["x"]), schedule.matrix(operation)
    operands: dict[str, Value | Argument] = {"x": x, **table.buffers}
    if updates := schedule.updates(operation):
        operands |= {"loras": updates.loras, "shrunk": schedule.shrunk(updates, x, table.rows, is_table=True)}
    return schedule.by_row(
        "lookup", table.constants | {"parts": x.width}, operands, x.width * table.columns, spreads=True
    )


def _norm(schedule: Schedule, operation: Operation) -> Value:
    x, parts = schedule.value(operation["x"]), parts_of(operation)
    constants: dict[str, Constant] = {"parts": parts, "width": x.width // parts}
    constants |= {"centred": int(operation.get("centred", 0)), "epsilon": float(operation.get("epsilon", 0))}
    vectors = {name: schedule.vector(operation.get(name)) for name in ("weight", "bias")}
    return schedule.by_row("norm", constants, {"x": x, **vectors}, x.width)


def _angles(schedule: Schedule, operation: Operation) -> Value:
    pairs = schedule.array(operation["frequencies"]).size
    operands = {"x": schedule.value(operation["x"]), "frequencies": schedule.vector(operation["frequencies"])}
    return schedule.by_row("angles", {"pairs": pairs, "scale": float(operation.get("scale", 1))}, operands, 2 * pairs)


def _rotate(schedule: Schedule, operation: Operation) -> Value:
    x, angles = schedule.value(operation["x"]), schedule.value(operation["angles"])
    constants = {"width": x.width, "size": int(operation.get("size", 1)), "pairs": angles.width // 2}
    constants["interleaved"] = int(operation.get("interleaved", 0))
    return schedule.by_row("rotate", constants, {"x": x, "other": angles}, x.width, spreads=True)


def _gate(schedule: Schedule, operation: Operation) -> Value:
    parts, width = parts_of(operation), int(operation.get("width", 1))
    operands = {"x": schedule.columns(operation, "x")}
    if "factor" in operation:
        operands["other"] = schedule.columns(operation, "factor")
    constants: dict[str, Constant] = {
        "parts": parts,
        "width": width,
        "activation": Member("Gate", operation["activation"]),
    }
    constants |= {"alpha": float(operation.get("alpha", 1)), "limit": float(operation.get("limit", 0))}
    constants |= {f"{name}_width": operands.get(name, operands["x"]).width // parts for name in ("x", "other")}
    return schedule.by_row("gate", constants, operands, parts * width, spreads=True)


def _map(schedule: Schedule, operation: Operation) -> Value:
    function = "add" if operation["kind"] == "add" else operation["function"]
    operands = {name: schedule.value(operation[name]) for name in "abc"[: _OPERANDS.get(function, 2)]}
    width = max(each.width for each in operands.values())
    constants: dict[str, Constant] = {"function": Member("Function", function), "width": width}
    constants |= {f"{name}_step": name in operands and operands[name].width == width for name in "abc"}
    return schedule.by_row("map", constants, operands, width, spreads=True)


def _arrange(schedule: Schedule, operation: Operation) -> Value:
    stretches = schedule.array(operation["stretches"]).tolist()
    columns = np.concatenate(
        [4 * (first + step * np.arange(count)) + source for source, first, step, count in stretches]
    )
    listed = schedule.model.weights.vector(("columns", operation["stretches"]), columns.astype(np.int32))
    operands = {name: schedule.value(operation[name]) for name in "abcd" if name in operation}
    return schedule.by_row(
        "arrange", {"width": len(columns)}, {**operands, "columns": listed}, len(columns), spreads=True
    )


def _of_each_part(schedule: Schedule, operation: Operation) -> Value:
    kind, x, parts = operation["kind"], schedule.value(operation["x"]), parts_of(operation)
    constants = {"parts": parts, "width": x.width // parts, "kept": int(operation.get("kept", 1))}
    width = {"sum": parts, "softmax": x.width, "top": 2 * constants["kept"] * parts}[kind]
    return schedule.by_row(kind, constants, {"x": x}, width)


def _of_each_value(schedule: Schedule, operation: Operation) -> Value:
    x, function = schedule.value(operation["x"]), {"log": "logarithms", "softplus": "softplus"}[operation["kind"]]
    return schedule.by_row(function, {"width": x.width}, {"x": x}, x.width, spreads=True)


def _by_index(schedule: Schedule, operation: Operation) -> Value:
    kind, parts, width = operation["kind"], parts_of(operation), int(operation.get("width", 1))
    operands = {name: schedule.value(operation[name]) for name in ("x", "indices", "updates")[: 2 + (kind == "put")]}
    x, indices = operands["x"], operands["indices"]
    constants = {"parts": parts, "count": indices.width // parts, "x_width": x.width // parts, "width": width}
    return schedule.by_row(kind, constants, operands, x.width if kind == "put" else indices.width * width)


BY_ROW: dict[str, Callable[[Schedule, Operation], Value]] = {
    "ids": _of_step,
    "positions": _of_step,
    "pick": _pick,
    "lookup": _lookup,
    "norm": _norm,
    "angles": _angles,
    "rotate": _rotate,
    "gate": _gate,
    "map": _map,
    "add": _map,
    "arrange": _arrange,
    **dict.fromkeys(("sum", "softmax", "top"), _of_each_part),
    **dict.fromkeys(("log", "softplus"), _of_each_value),
    **dict.fromkeys(("take", "put"), _by_index),
}
