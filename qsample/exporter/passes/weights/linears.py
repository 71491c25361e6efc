"""Projections as one marker operator, `Linear(x, weight [out, in])`, which each target then spells its own way.

Weights keep torch's layout. A tied head is then the embedding table itself, and packing is concatenation.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import (
    MICROSOFT,
    Builder,
    attribute,
    inputs,
    made_by,
    nodes,
    only_consumer,
    replace,
    size,
    to_rewrite,
    weight,
)
from qsample.exporter.passes.weights.module_rows import note_module_rows
from qsample.exporter.passes.weights.quantized import ORIGIN, PARTS

LINEAR = "Linear"
DOMAIN = "qsample"


def mark_linears(model: ir.Model) -> None:
    for add, node in to_rewrite(model, "MatMul", "Gemm"):
        result, (x, matrix, *bias) = node.outputs[0], inputs(node)
        if attribute(result, "transA") or {attribute(result, "alpha"), attribute(result, "beta")} - {None, 1}:
            continue
        is_out_in = bool(attribute(result, "transB"))
        if (source := made_by(matrix, "Transpose")) and attribute(matrix, "perm") == [1, 0]:
            matrix, is_out_in = source[0], not is_out_in
        if not matrix.is_initializer() or len(weight(matrix).shape) != 2:
            continue
        if not is_out_in:
            origin = matrix.meta.get(ORIGIN)
            matrix = add.constant(ir.Tensor(weight(matrix).numpy().T), f"{matrix.name}.{node.name}")
            matrix.meta[ORIGIN] = origin
        flattened, restored = made_by(x, "Reshape"), only_consumer(result, "Reshape")
        if (
            flattened
            and restored
            and flattened[0].shape
            and restored.shape
            and flattened[0].shape[:-1] == restored.shape[:-1]
        ):
            x, result = flattened[0], restored  # GPT-2 flattens its tokens around each product
        product = add(LINEAR, x, matrix, domain=DOMAIN)
        product.type, product.shape = x.type, x.shape and ir.Shape([*x.shape[:-1], size(matrix, 0)])
        replace(result, add("Add", product, *bias) if bias else product)


def pack_linears(model: ir.Model) -> None:
    """Make one projection of those that read the same input: query, key and value; gate and up."""
    siblings: dict[Any, list[ir.Node]] = defaultdict(list)
    for node in nodes(model.graph, LINEAR):
        x, matrix = inputs(node)
        alike = (x, *(part.format for part in matrix.meta.get(PARTS, ())))
        siblings[alike if len(matrix.uses()) == 1 else node].append(node)
    note_module_rows(model, list(siblings.values()))
    groups = [group for group in siblings.values() if len(group) > 1]
    for group in groups:
        _pack(Builder(model.graph, group[0]), group)


def _pack(add: Builder, group: Sequence[ir.Node]) -> None:
    x, matrices = inputs(group[0])[0], [inputs(node)[1] for node in group]
    tensors = [weight(matrix) for matrix in matrices]
    stacked = add.constant(_stacked(tensors), f"{matrices[0].name}.packed")
    if PARTS in matrices[0].meta:
        stacked.meta[PARTS] = [part for matrix in matrices for part in matrix.meta[PARTS]]
    packed = add(LINEAR, x, stacked, domain=DOMAIN)
    packed.type, packed.shape = x.type, x.shape and ir.Shape([*x.shape[:-1], size(stacked, 0)])
    pieces = add.many("Split", len(group), packed, [tensor.shape[0] for tensor in tensors], axis=-1)
    for node, piece in zip(group, pieces, strict=True):
        replace(node.outputs[0], piece)


def _stacked(parts: Sequence[ir.TensorProtocol]) -> ir.TensorProtocol:
    """Stack matrices lazily, so that only one packed matrix is in memory at a time."""
    shape = ir.Shape([sum(part.shape.numpy()[0] for part in parts), parts[0].shape.numpy()[1]])
    return ir.LazyTensor(lambda: ir.Tensor(np.concatenate([p.numpy() for p in parts])), parts[0].dtype, shape)


def lower_to_matmul(model: ir.Model) -> None:
    for add, node in to_rewrite(model, LINEAR):
        replace(node.outputs[0], add("MatMul", node.inputs[0], add("Transpose", node.inputs[1], perm=[1, 0])))


def lower_to_fused_matmul(model: ir.Model) -> None:
    """Use ONNX Runtime's `FusedMatMul`, which packs a weight straight from the file, with no transposed copy."""
    for add, node in to_rewrite(model, LINEAR):
        replace(node.outputs[0], add("FusedMatMul", *node.inputs, transB=1, domain=MICROSOFT))
