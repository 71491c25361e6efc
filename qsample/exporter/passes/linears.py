"""Projections as one marker operator, `Linear(x, weight [out, in])`, which each variant then spells its own way.

Weights keep torch's layout. A tied head is then the embedding table itself, and packing is concatenation.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qsample.exporter.passes.editing import (
    MICROSOFT,
    Builder,
    attribute,
    constant,
    inputs,
    made_by,
    nodes,
    prune,
    replace,
    weight,
)
from qsample.exporter.passes.quantized import Parts

LINEAR = "Linear"
DOMAIN = "qsample"


def mark_linears(model: ir.Model) -> None:
    for node in nodes(model.graph, "MatMul") + nodes(model.graph, "Gemm"):
        result, (x, matrix, *bias) = node.outputs[0], inputs(node)
        if attribute(result, "transA") or {attribute(result, "alpha"), attribute(result, "beta")} - {None, 1}:
            continue
        is_out_in = bool(attribute(result, "transB"))
        if (source := made_by(matrix, "Transpose")) and attribute(matrix, "perm") == [1, 0]:
            matrix, is_out_in = source[0], not is_out_in
        array = _stored(matrix)
        if array is None or array.ndim != 2:
            continue
        add = Builder(model.graph, node)
        if not (is_out_in and matrix.is_initializer()):
            matrix = add.constant(ir.Tensor(array if is_out_in else array.T), f"{_origin(matrix)}.{node.name}")
        product = add(LINEAR, x, matrix, domain=DOMAIN)
        product.type, product.shape = result.type, result.shape
        replace(result, add("Add", product, *bias) if bias else product)
    prune(model)


def _origin(value: ir.Value) -> str | None:
    return value.name if value.is_initializer() else _origin(made_by(value, "Gather")[0])


def _stored(value: ir.Value) -> np.ndarray | None:
    """A view of the weight behind `value`, which may be one expert's slice of a stack."""
    if value.is_initializer():
        return weight(value).numpy()
    if (source := made_by(value, "Gather")) and not attribute(value, "axis"):
        stack, index = _stored(source[0]), constant(source[1])
        return stack[index] if stack is not None and isinstance(index, int) else None
    return None


def pack_linears(model: ir.Model, quantized: dict[str, Parts]) -> None:
    """Make one projection of those that read the same input: query, key and value; gate and up."""
    siblings: dict[Any, list[ir.Node]] = defaultdict(list)
    for node in nodes(model.graph, LINEAR):
        x, matrix = inputs(node)
        if len(matrix.uses()) == 1:
            siblings[x, *(part.format for part in quantized.get(str(matrix.name), ()))].append(node)
    for (x, *is_quantized), group in siblings.items():
        if not 2 <= len(group) <= 3:  # more are experts, too large to copy at once
            continue
        parts = [weight(inputs(node)[1]) for node in group]
        add = Builder(model.graph, group[0])
        names = [str(inputs(node)[1].name) for node in group]
        packed = add(LINEAR, x, add.constant(_stacked(parts), f"{names[0]}.packed"), domain=DOMAIN)
        if is_quantized:
            quantized[f"{names[0]}.packed"] = [part for name in names for part in quantized.pop(name)]
        packed.type = x.type
        pieces = add.many("Split", len(group), packed, [part.shape[0] for part in parts], axis=-1)
        for node, piece in zip(group, pieces, strict=True):
            replace(node.outputs[0], piece)
    prune(model)


def _stacked(parts: Sequence[ir.TensorProtocol]) -> ir.TensorProtocol:
    """Lazy, so that only one packed matrix is in memory at a time."""
    shape = ir.Shape([sum(part.shape.numpy()[0] for part in parts), parts[0].shape.numpy()[1]])
    return ir.LazyTensor(lambda: ir.Tensor(np.concatenate([p.numpy() for p in parts])), parts[0].dtype, shape)


def lower_linears(model: ir.Model, *, for_onnxruntime: bool) -> None:
    for node in nodes(model.graph, LINEAR):
        add, (x, matrix) = Builder(model.graph, node), inputs(node)
        if for_onnxruntime:  # it packs the weight straight from the file, with no transposed copy
            replace(node.outputs[0], add("FusedMatMul", x, matrix, transB=1, domain=MICROSOFT))
        else:
            replace(node.outputs[0], add("MatMul", x, add("Transpose", matrix, perm=[1, 0])))
    prune(model)
