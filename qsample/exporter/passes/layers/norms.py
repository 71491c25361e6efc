"""Lower the norm marker: to ONNX Runtime's operators, to the standard ones, or to plain arithmetic."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import MICROSOFT, Builder, attribute, cast, inputs, made_by, replace, to_rewrite, weight
from qsample.nn.markers import NORM

FLOAT = ir.DataType.FLOAT


def _rms_norms(model: ir.Model) -> Iterator[tuple[Builder, ir.Value, ir.Value, ir.Value, float]]:
    """Yield each RMSNorm's builder, result, input, scale and epsilon. A LayerNorm gets the standard operator."""
    for add, node in to_rewrite(model, NORM):
        result, (x, scale, *bias) = node.outputs[0], inputs(node)
        if attribute(result, "centred"):
            replace(result, add("LayerNormalization", x, scale, *bias, axis=-1, epsilon=attribute(result, "epsilon")))
        else:
            yield add, result, x, scale, attribute(result, "epsilon")


def fuse_norms(model: ir.Model) -> None:
    """Use ONNX Runtime's kernels, which also take in the residual sum before a norm."""
    for add, result, x, scale, epsilon in _rms_norms(model):
        if (terms := made_by(x, "Add")) and is_residual(*terms):
            operator = "SkipSimplifiedLayerNormalization"
            normed, _, _, total = add.many(operator, 4, *terms, scale, domain=MICROSOFT, epsilon=epsilon)
            replace(x, total)
        else:
            normed = add("SimplifiedLayerNormalization", x, scale, axis=-1, epsilon=epsilon, stash_type=int(FLOAT))
        replace(result, normed)
    model.graph.sort()  # a sum may have had users before its norm


def is_residual(a: ir.Value, b: ir.Value) -> bool:
    """Whether these two terms are hidden states [B, S, width] of one shape."""
    return a.shape is not None and len(a.shape) == 3 and a.shape == b.shape and not a.shape.has_unknown_dim()


def use_standard_norms(model: ir.Model) -> None:
    """Use ONNX's `RMSNormalization` on float32, since a runtime may ignore its `stash_type`."""
    for add, result, x, scale, epsilon in _rms_norms(model):
        wide_scale = weight(scale).numpy().astype(np.float32)
        normed = add("RMSNormalization", cast(add, x, FLOAT), wide_scale, axis=-1, epsilon=epsilon)
        replace(result, normed if x.dtype == FLOAT else cast(add, normed, result.dtype))


def spell_out_norms(model: ir.Model) -> None:
    """Use the arithmetic that torch would write, which compilers know how to fuse."""
    for add, result, x, scale, epsilon in _rms_norms(model):
        wide = cast(add, x, FLOAT)
        mean = add("ReduceMean", add("Pow", wide, np.float32(2)), [-1], keepdims=1)
        normed = add("Mul", wide, add("Reciprocal", add("Sqrt", add("Add", mean, np.float32(epsilon)))))
        replace(result, add("Mul", scale, normed if x.dtype == FLOAT else cast(add, normed, result.dtype)))
