"""RMS normalisation as ONNX's `RMSNormalization`.

The model's own casts stay around it, so it computes in float32 whatever a runtime makes of `stash_type`.
"""

import numpy as np
import onnx_ir as ir

from qsample.exporter.passes.editing import Builder, constant, inputs, made_by, nodes, only_consumer, prune, replace


def fuse_rms_norms(model: ir.Model) -> int:
    fused = 0
    for node in nodes(model.graph, "Mul"):
        (x, factor), result = inputs(node), node.outputs[0]
        width = None if x.shape is None or len(x.shape) == 0 else x.shape[-1]
        epsilon = _epsilon(factor, x)
        if epsilon is None or x.dtype != ir.DataType.FLOAT or not isinstance(width, int):
            continue
        add = Builder(model.graph, node)
        scale = _scale(result, width)
        if scale is None:
            scale = add.constant(np.ones(width, np.float32))
        else:
            result = result.consumers()[0].outputs[0]
        replace(result, add("RMSNormalization", x, scale, axis=-1, epsilon=epsilon))
        fused += 1
    prune(model)
    return fused


def _epsilon(factor: ir.Value, x: ir.Value) -> float | None:
    """If `factor` is (mean(x ** 2) + epsilon) ** -0.5."""
    if (root := made_by(factor, "Reciprocal")) and (under := made_by(root[0], "Sqrt")):
        terms = made_by(under[0], "Add")
    elif (power := made_by(factor, "Pow")) and constant(power[1]) == -0.5:
        terms = made_by(power[0], "Add")
    else:
        return None
    if not terms or len(mean := made_by(terms[0], "ReduceMean")) != 2 or constant(mean[1]) != [-1]:
        return None
    square, epsilon = made_by(mean[0], "Pow"), constant(terms[1])
    is_square = square[:1] == [x] and constant(square[1]) == 2
    return epsilon if is_square and isinstance(epsilon, float) else None


def _scale(normalised: ir.Value, width: int) -> ir.Value | None:
    """The weight that multiplies `normalised`, if that is its only use."""
    factors = made_by(only_consumer(normalised, "Mul"), "Mul")
    return next((each for each in factors if each.is_initializer() and each.shape == ir.Shape([width])), None)
