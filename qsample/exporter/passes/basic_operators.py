"""Spell the operators that WebGPU has no kernel for, or none for that type, in those that it has."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from qsample.exporter.passes.editing import Builder, constant, inputs, prune, replace, weight

BOOL, FLOAT, INT32 = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT32


def _everywhere(model: ir.Model, *op_types: str) -> list[tuple[Builder, ir.Node]]:
    """Also in the bodies of `If` and `Loop`."""
    found = [node for node in model.graph.all_nodes() if node.op_type in op_types]
    return [(Builder(node.graph, node), node) for node in found if node.graph is not None]


def spell_out_logic(model: ir.Model) -> int:
    """`IsNaN` and `Or` have no kernel. `And` has, but it is silently wrong when it broadcasts.

    onnxruntime-ep-webgpu 0.4 uses one cached shader for it, whichever of the two sides is the one that is broadcast.
    """
    for add, node in _everywhere(model, "IsNaN"):  # in two shaders, so that no driver can fold it as it may `x != x`
        (x,) = inputs(node)
        is_number = add("Or", add("Less", x, np.float32(1)), add("Greater", x, np.float32(0)))
        replace(node.outputs[0], add("Not", is_number))
    found = _everywhere(model, "And", "Or")
    for add, node in found:
        numbers = [add("Cast", each, to=int(FLOAT)) for each in inputs(node)]
        combined = add("Mul" if node.op_type == "And" else "Add", *numbers)
        replace(node.outputs[0], add("Greater", combined, np.float32(0)))
    prune(model)
    return len(found)


def spell_out_softplus(model: ir.Model) -> int:
    """Hybrids take it in float32. torch writes it with constants in `CastLike`, which has no kernel either."""
    found = _everywhere(model, "Softplus")
    for add, node in found:
        (x,), result = inputs(node), node.outputs[0]
        small = add("Log", add("Add", add("Exp", add("Neg", add("Abs", x))), np.float32(1)))
        replace(result, add("Add", add("Relu", x), small))
    for add, node in _everywhere(model, "CastLike") if found else ():
        replace(node.outputs[0], add("Cast", node.inputs[0], to=int(inputs(node)[1].dtype or FLOAT)))
    prune(model)
    return len(found)


def spell_out_remainders(model: ir.Model) -> int:
    """The sampler takes none of a negative number."""
    found = _everywhere(model, "Mod")
    for add, node in found:
        a, b = inputs(node)
        replace(node.outputs[0], add("Sub", a, add("Mul", add("Div", a, b), b)))
    prune(model)
    return len(found)


def spell_out_padding(model: ir.Model) -> int:
    """At the end of the last axis, which is all that the sampler and the attention ask for."""
    count = 0
    for add, node in _everywhere(model, "Pad"):
        x, pads, *fill = inputs(node)
        amounts = constant(pads)
        if amounts is None or any(amounts[:-1]) or not fill:
            continue
        one_column = add("Shape", add("Slice", x, [0], [1], [-1]))
        filler = add("Expand", np.full(amounts[-1], constant(fill[0]), weight(fill[0]).dtype.numpy()), one_column)
        replace(node.outputs[0], add("Concat", x, filler, axis=-1))
        count += 1
    prune(model)
    return count


def pick_in_float32(model: ir.Model) -> int:
    """Gathers and slices of booleans and integers. Ids, counts and positions are below 2^24, so none is rounded."""
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    count = 0
    for add, node in _everywhere(model, "GatherElements", "GatherND", "Slice"):
        data, *rest = inputs(node)
        if data.dtype not in (BOOL, INT32):
            continue
        if node.op_type == "GatherElements" and data.shape is not None and len(data.shape) == 1:
            result = add("Gather", data, *rest)
        else:
            picked = add(node.op_type, add("Cast", data, to=int(FLOAT)), *rest, **node.attributes)
            result = add("Cast", picked, to=int(data.dtype))
        replace(node.outputs[0], result)
        count += 1
    prune(model)
    return count
