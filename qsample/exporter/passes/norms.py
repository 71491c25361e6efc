"""Fuse RMS normalisation, and the residual addition before it, by onnxscript's rules for ONNX Runtime."""

from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import RewriteRuleSet
from onnxscript.rewriter.ort_fusions.rms_normalization import RmsNormFusion
from onnxscript.rewriter.ort_fusions.skip_normalization import SkipRmsNormFusion

from qsample.exporter.passes.editing import prune

RMS_NORM = "SimplifiedLayerNormalization"


class _WithWeights(RmsNormFusion):
    """onnxscript 0.7 takes any product for the scale, though a norm without one may be followed by a product."""

    def check(self, op: Any, x: ir.Value, scale: ir.Value, **rest: Any) -> Any:
        is_weight = scale.is_initializer() and x.shape is not None and scale.shape == ir.Shape([x.shape[-1]])
        return is_weight and super().check(op, x, scale, **rest)

    def rewrite(self, op: Any, x: ir.Value, scale: ir.Value, epsilon: ir.Value, **rest: Any) -> Any:
        if x.dtype != scale.dtype:  # Gemma scales in float32, and the GPU kernels take one type
            x = op.Cast(x, to=scale.dtype)
        return super().rewrite(op, x, scale, epsilon, **rest)


def fuse_norms(model: ir.Model) -> int:
    return _apply(model, *(_WithWeights.rule("RmsNorm", scale_is_last) for scale_is_last in (False, True)))


def fuse_residuals(model: ir.Model) -> int:
    # Without the rules that take in a bias: they would mistake any sum of three terms for one.
    return _apply(model, SkipRmsNormFusion.rule("SkipRmsNorm"))


def _apply(model: ir.Model, *rules: Any) -> int:
    count = RewriteRuleSet(rules).apply_to_model(model)
    prune(model)
    model.graph.sort()  # a fused sum may have had users before the norm
    return count
