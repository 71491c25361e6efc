"""Spell the operators that WebGPU has no kernel for, or none for that type, in those that it has."""

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import constant, infer_shapes, inputs, replace, to_rewrite, weight

BOOL, FLOAT, INT32 = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT32


def spell_out_logic(model: ir.Model) -> None:
    """Replace `IsNaN` and `Or`, which have no kernel, and `And`, which is silently wrong when it broadcasts.

    onnxruntime-ep-webgpu 0.4 uses one cached shader for it, whichever of the two sides is the one that is broadcast.
    """
    for add, node in to_rewrite(model, "IsNaN"):  # in two shaders, so that no driver can fold it as it may `x != x`
        (x,) = inputs(node)
        is_number = add("Or", add("Less", x, np.float32(1)), add("Greater", x, np.float32(0)))
        replace(node.outputs[0], add("Not", is_number))
    for add, node in to_rewrite(model, "And", "Or"):
        numbers = [add("Cast", each, to=int(FLOAT)) for each in inputs(node)]
        combined = add("Mul" if node.op_type == "And" else "Add", *numbers)
        replace(node.outputs[0], add("Greater", combined, np.float32(0)))


def spell_out_softplus(model: ir.Model) -> None:
    """Replace a hybrid's float32 `Softplus`, and the `CastLike` nodes that torch writes around it."""
    found = to_rewrite(model, "Softplus")
    for add, node in found:
        (x,), result = inputs(node), node.outputs[0]
        small = add("Log", add("Add", add("Exp", add("Neg", add("Abs", x))), np.float32(1)))
        replace(result, add("Add", add("Relu", x), small))
    if found:
        spell_out_cast_like(model)


def spell_out_cast_like(model: ir.Model) -> None:
    for add, node in to_rewrite(model, "CastLike"):
        replace(node.outputs[0], add("Cast", node.inputs[0], to=int(inputs(node)[1].dtype or FLOAT)))


def spell_out_remainders(model: ir.Model) -> None:
    """Replace `Mod` by a division. That is wrong for a negative number, which the sampler never gives it."""
    for add, node in to_rewrite(model, "Mod"):
        a, b = inputs(node)
        replace(node.outputs[0], add("Sub", a, add("Mul", add("Div", a, b), b)))


def spell_out_padding(model: ir.Model) -> None:
    """Replace a `Pad` at the end of the last axis, which is all that the sampler and attention ask for."""
    for add, node in to_rewrite(model, "Pad"):
        x, pads, *fill = inputs(node)
        amounts = constant(pads)
        if amounts is None or any(amounts[:-1]) or not fill:
            continue
        one_column = add("Shape", add("Slice", x, [0], [1], [-1]))
        filler = add("Expand", np.full(amounts[-1], constant(fill[0]), weight(fill[0]).dtype.numpy()), one_column)
        replace(node.outputs[0], add("Concat", x, filler, axis=-1))


def pick_in_float32(model: ir.Model) -> None:
    """Gather and slice booleans and integers as floats. They are all below 2^24, so none is rounded."""
    infer_shapes(model)
    for add, node in to_rewrite(model, "GatherElements", "GatherND", "Slice"):
        data, *rest = inputs(node)
        if data.dtype not in (BOOL, INT32):
            continue
        if node.op_type == "GatherElements" and data.shape is not None and len(data.shape) == 1:
            result = add("Gather", data, *rest)
        else:
            picked = add(node.op_type, add("Cast", data, to=int(FLOAT)), *rest, **node.attributes)
            result = add("Cast", picked, to=int(data.dtype))
        replace(node.outputs[0], result)


FOR_WEBGPU = spell_out_logic, spell_out_padding, spell_out_remainders, pick_in_float32
