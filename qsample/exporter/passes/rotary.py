"""Recognise rotary position embedding, and tabulate it for a fused attention kernel."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from qsample.exporter.passes.editing import attribute, constant, made_by


class Rotation(NamedTuple):
    x: ir.Value
    cos: ir.Value
    sin: ir.Value


def match(value: ir.Value, size: int) -> Rotation | None:
    """`value` as x * cos + concat(-x[half:], x[:half]) * sin, over a whole head of `size`."""
    terms = [made_by(term, "Mul") for term in made_by(value, "Add")]
    if not terms or not all(terms):
        return None
    (x, cos), (turned, sin) = terms
    halves = made_by(turned, "Concat")
    if len(halves) != 2 or attribute(turned, "axis") not in (-1, 3) or not (negated := made_by(halves[0], "Neg")):
        return None
    if _span(negated[0], x, size) != range(size // 2, size) or _span(halves[1], x, size) != range(size // 2):
        return None
    return Rotation(x, cos, sin)


def _span(value: ir.Value, of: ir.Value, size: int) -> range | None:
    given = made_by(value, "Slice")
    numbers = [constant(bound) for bound in given[1:]]
    if given[:1] != [of] or len(numbers) != 4 or None in numbers or numbers[2] not in ([3], [-1]):
        return None
    return range(size)[numbers[0][0] : numbers[1][0] : numbers[3][0]]


def table(model: ir.Model, factor: ir.Value, length: int) -> np.ndarray | None:
    """[length, half a head]: `factor` at every position, or None unless it depends on the position alone."""
    sources = [value for value in model.graph.inputs if value.name in ("input_ids", "start_position")]
    try:
        graph = ir.convenience.extract(model.graph, sources, [factor])
    except ValueError:
        return None
    if any(user.op_type != "Shape" for user in graph.inputs[0].consumers()):
        return None
    feeds = {"input_ids": np.zeros((1, length), np.int32), "start_position": np.zeros((1, 1), np.int32)}
    evaluator = ReferenceEvaluator(ir.to_proto(ir.Model(graph, ir_version=model.ir_version)))
    values = np.asarray(evaluator.run(None, feeds)[0])  # type: ignore[index]
    if values.shape[:-1] != (1, 1, length):
        return None
    first, second = np.split(values[0, 0], 2, axis=-1)
    return np.ascontiguousarray(first) if np.array_equal(first, second) else None
