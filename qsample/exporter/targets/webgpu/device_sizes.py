"""Turn a dynamic axis into numbers on the device.

`Shape` gives its result to the host. Arithmetic on it would be uploaded in mid-step, which prevents graph capture.
"""

from functools import cache

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import (
    Builder,
    attribute,
    constant,
    inputs,
    made_by,
    nodes,
    prune,
    replace_node,
    to_rewrite,
)


def count_on_device(model: ir.Model) -> None:
    """Rewrite `Range(0, size, 1)` and `Cast(size)`, where the size is that of an axis."""
    for add, node in to_rewrite(model, "Range"):
        start, limit, step = inputs(node)
        if constant(start) == 0 and constant(step) == 1 and (ones := _ones(add, limit)) is not None:
            counted = add("CumSum", ones, np.int32(0), exclusive=1)
            replace_node(node, add("Cast", counted, to=int(start.dtype or ir.DataType.INT64)))
    prune(model)
    for add, node in to_rewrite(model, "Cast"):
        if (ones := _ones(add, inputs(node)[0])) is not None:
            node.replace_input_with(0, add("ReduceSum", ones, keepdims=0))


def reshape_without_arithmetic(model: ir.Model) -> None:
    """Replace each `Reshape`'s computed shape by a constant, or else by the `Shape` of zeros that have that shape."""
    graph = model.graph
    axes = {str(name): (value, axis) for value in graph.inputs for axis, name in enumerate(value.shape or ())}
    at_start = Builder(graph, graph[0])

    @cache
    def shape_of_zeros(sizes: tuple[int | str, ...]) -> ir.Value:
        zeros = at_start.constant(np.zeros([size if isinstance(size, int) else 1 for size in sizes], np.float32))
        for place, size in enumerate(sizes):
            if isinstance(size, str):
                source, axis = axes[size]
                ones = at_start("Expand", np.ones(1, np.float32), at_start("Shape", source, start=axis, end=axis + 1))
                zeros = at_start("Mul", zeros, at_start("Reshape", ones, [-1] + [1] * (len(sizes) - place - 1)))
        return at_start("Shape", zeros)

    for node in nodes(graph, "Reshape"):
        (x, shape), wanted = inputs(node), _sizes(node.outputs[0])
        if not made_by(shape, "Concat") or not wanted:
            continue
        kept = [0 if size in _sizes(x)[place : place + 1] else size for place, size in enumerate(wanted)]
        if sum(isinstance(size, str) for size in kept) <= 1:
            shape = at_start.constant([-1 if isinstance(size, str) else size for size in kept])
        elif all(isinstance(size, int) or size in axes for size in wanted):
            shape = shape_of_zeros(wanted)
        else:
            continue
        node.replace_input_with(1, shape)
        node.attributes.pop("allowzero", None)


def _sizes(value: ir.Value) -> tuple[int | str, ...]:
    """The size or the name of each of `value`'s axes, or nothing if one of them has neither."""
    if value.shape is None or value.shape.has_unknown_dim():
        return ()
    return tuple(size if isinstance(size, int) else str(size) for size in value.shape)


def _ones(add: Builder, size: ir.Value) -> ir.Value | None:
    """Make a vector of `size` float32 ones, or return None if the scalar `size` is not read from a shape."""
    if cast := made_by(size, "Cast"):
        size = cast[0]
    shape, *index = made_by(size, "Gather") or made_by(size, "Squeeze")[:1] or [size]
    if shape is size or not (source := made_by(shape, "Shape")):
        return None
    if index:
        axis = (attribute(shape, "start") or 0) + constant(index[0])
        shape = add("Shape", source[0], start=axis, end=axis + 1)
    return add("Expand", np.ones(1, np.float32), shape)
