"""Turn a program into the launches of one bucket. A product takes in the norm before it and the sum after it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from qsample.backends.native_cuda import layers, products
from qsample.backends.native_cuda.launches import Launch
from qsample.backends.native_cuda.rows import BY_ROW, parts_of
from qsample.backends.native_cuda.schedule import INDEX, Model, Operation, Schedule, Value
from qsample.backends.native_cuda.step import Bucket

# The settings that may name another operation's result.
OPERANDS: tuple[str, ...] = ("x", "a", "b", "c", "d", "factor", "angles", "indices", "updates", "choices", "weights")
OPERANDS += ("query", "key", "value", "decay", "rate", "before", "after", "remaining")


class Lowered(NamedTuple):
    launches: list[Launch]
    outputs: dict[str, Value]


def lower(model: Model, bucket: Bucket, given: Mapping[str, Value]) -> Lowered:
    """The CPU's kernels have checked the program's shapes and indices. What they take and these do not is an error."""
    program, schedule = model.program, Schedule(model, bucket, given)
    indexed = ({**each, INDEX: at} for at, each in enumerate(program.operations))
    operations: dict[int, Any] = dict(enumerate(indexed, len(program.inputs)))  # by their results' operands
    norms, summed = _taken_in(operations)
    waiting = {*norms.values(), *(product for product, _ in summed.values())}

    def linear(operand: int, added: Value | None = None) -> Value:
        return products.linear(schedule, operations[operand], operations.get(norms.get(operand, -1)), added)

    for operand, operation in operations.items():
        if operand in waiting:
            continue
        if operand in summed:
            product, other = summed[operand]
            result = linear(product, schedule.value(other))
        elif (kind := operation["kind"]) == "linear":
            result = linear(operand)
        elif kind == "attention":
            result = layers.attention(schedule, operation, operation[INDEX])
        else:
            result = _OTHERS[str(kind)](schedule, operation)
        schedule.results[operand] = result
    outputs = {
        program.outputs[int(each["out"])]: schedule.results[at] for at, each in operations.items() if "out" in each
    }
    return Lowered(schedule.launches, outputs)


def _taken_in(operations: Mapping[int, Operation]) -> tuple[dict[int, int], dict[int, tuple[int, int]]]:
    """By product, the norm that only it reads. And by sum, the product that only it reads, and its other operand."""
    readers = Counter(each[name] for each in operations.values() for name in OPERANDS if name in each)

    def is_private(operand: int, kind: str) -> bool:
        found = operations.get(operand, {})
        return found.get("kind") == kind and readers[operand] == 1 and "out" not in found

    norms, summed = {}, {}
    for operand, operation in operations.items():
        if operation["kind"] == "linear" and is_private(operation["x"], "norm"):
            norm = operations[operation["x"]]
            if parts_of(norm) == parts_of(operation) == 1 and not norm.get("centred") and "bias" not in norm:
                norms[operand] = operation["x"]
        elif operation["kind"] == "add":
            for product, other in [(operation["a"], operation["b"]), (operation["b"], operation["a"])]:
                if is_private(product, "linear") and other in operations:
                    summed[operand] = product, other
    return norms, summed


_OTHERS = {**BY_ROW, "experts": products.experts, "convolve": layers.convolve, "recur": layers.recur}
