"""A mixture of SwiGLU experts as ONNX Runtime's `MoE` or `QMoE`, which route on the device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import MICROSOFT, Builder, cast, inputs, made_by, replace_node, size, to_rewrite, weight
from qsample.exporter.passes.layers.experts import MERGE, experts_of, routed_input
from qsample.exporter.passes.layers.gates import packed_input
from qsample.exporter.passes.weights.quantized import PARTS, lazy, packed, stacked_scales

UNCHOSEN = np.float32(-1e4)  # the router's logit for an expert that a token does not use


def fuse_experts(model: ir.Model) -> None:
    for add, second in to_rewrite(model, MERGE):
        both = packed_input(routed_input(second), "silu") if second.inputs[1] is not None else None
        first = both.producer() if both is not None and made_by(both, MERGE) else None
        if first is None:
            continue
        ups, downs = ([inputs(expert)[1] for expert in experts_of(merge)] for merge in (first, second))
        formats = {tuple(part.format for part in matrix.meta.get(PARTS, ())) for matrix in ups + downs}
        is_symmetric = all(part.is_symmetric for matrix in ups + downs for part in matrix.meta.get(PARTS, ()))
        if len(formats) == 1 and is_symmetric:  # QMoE's kernels have not been tried with anything else
            _fuse(add, second, routed_input(first), ups, downs)


def _fuse(add: Builder, merge: ir.Node, x: ir.Value, ups: list[ir.Value], downs: list[ir.Value]) -> None:
    """Fuse one mixture. `MoE` takes a softmax, so it gets the weights' logarithms and is scaled by their sum."""
    (chosen, weights), dtype = inputs(merge)[:2], weight(ups[0]).dtype
    numbers = add("Unsqueeze", add("Cast", chosen, to=int(ir.DataType.INT32)), [2])
    logarithms = add("Unsqueeze", add("Log", add("Cast", weights, to=int(ir.DataType.FLOAT))), [2])
    each = add("Where", add("Equal", numbers, np.arange(len(ups), dtype=np.int32)), logarithms, UNCHOSEN)
    logits = add("Cast", add("ReduceMax", each, [1], keepdims=0), to=int(dtype))

    settings: dict[str, Any] = {"k": size(chosen, 1), "normalize_routing_weights": 1, "activation_type": "swiglu"}
    settings |= {"swiglu_fusion": 1, "activation_alpha": 1.0, "activation_beta": 0.0}
    alternating = np.arange(size(ups[0], 0)).reshape(2, -1).T.ravel()  # a gate's row, then the row that it multiplies
    given = [*_stacked(add, ups, alternating), None, *_stacked(add, downs, np.arange(size(downs[0], 0)))]
    if parts := ups[0].meta.get(PARTS):
        settings |= {"expert_weight_bits": parts[0].bits, "block_size": parts[0].block, "weights_prepacked": 0}
    mixed = add("QMoE" if parts else "MoE", x, logits, *given, domain=MICROSOFT, **settings)
    replace_node(merge, add("Mul", mixed, add("ReduceSum", weights, [1])))


def _stacked(add: Builder, matrices: list[ir.Value], order: np.ndarray) -> list[ir.Value]:
    """The experts' matrices as one tensor with their rows in `order`, and then their scales if they are quantized."""

    def stack(name: str, read: Callable[[ir.Value], np.ndarray]) -> ir.Value:
        like = ir.tensor(read(matrices[0]))
        tensor = lazy(
            lambda: np.stack([read(each)[order] for each in matrices]), like.dtype, len(matrices), *like.shape.numpy()
        )
        return add.constant(tensor, f"{matrices[0].name}.{name}")

    if PARTS not in matrices[0].meta:
        return [stack("stack", lambda matrix: weight(matrix).numpy())]
    scales = stack("scales", lambda matrix: stacked_scales(matrix.meta[PARTS]))
    return [stack("values", lambda matrix: packed(matrix.meta[PARTS])), cast(add, scales, weight(matrices[0]).dtype)]
