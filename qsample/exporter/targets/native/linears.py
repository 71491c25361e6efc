"""Projections as native operations, with their biases and gates. They read the stock graph's own weights."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import (
    Builder,
    attribute,
    before_casts,
    inputs,
    made_by,
    only_consumer,
    replace,
    size,
    to_rewrite,
    weight,
)
from qsample.exporter.passes.layers.experts import MERGE, experts_of, routed_input
from qsample.exporter.passes.layers.gates import packed_input
from qsample.exporter.passes.weights.linears import LINEAR
from qsample.exporter.targets.native.chains import add_operation
from qsample.nn.markers import GATE


class _Matrix(NamedTuple):
    operands: dict[str, ir.Value | None]
    settings: dict[str, Any]
    rows: int


def pack_biases(model: ir.Model) -> None:
    """Add the biases of a packed projection before it is split."""
    for add, split in to_rewrite(model, "Split"):
        biased = [_with_bias(piece) for piece in split.outputs]
        if attribute(split.outputs[0], "axis") != -1 or all(bias is None for _, bias in biased):
            continue
        if any(piece.shape is None for piece, bias in biased if bias is None):
            continue
        joined = np.concatenate(
            [np.zeros(size(piece, -1), np.float32) if bias is None else weight(bias).numpy() for piece, bias in biased]
        )
        product = inputs(split)[0]
        total = add("Add", product, joined)
        total.type, total.shape = product.type, product.shape
        split.replace_input_with(0, total)
        for piece, (with_bias, _) in zip(split.outputs, biased, strict=True):
            if with_bias is not piece:
                replace(with_bias, piece)


def route_natively(model: ir.Model) -> None:
    for add, node in to_rewrite(model, MERGE):
        (chosen, weights), matrices = node.inputs[:2], list(map(_matrix, experts_of(node)))
        operands = {"x": routed_input(node), "chosen": chosen, "weights": weights}
        for number, matrix in enumerate(matrices):
            operands |= {f"{name}.{number}": value for name, value in matrix.operands.items()}
        result, gate = _with_gate(node.outputs[0]) if weights is None else (node.outputs[0], {})
        settings = {"experts": len(matrices), **matrices[0].settings, **gate}
        replace(result, *add_operation(add, "experts", operands, **settings))


def project_natively(model: ir.Model) -> None:
    """A head that is tied to the embedding table also serves its lookups, so that it is in memory once."""
    for add, node in to_rewrite(model, "MatMulNBits", LINEAR):
        matrix = _matrix(node)
        result, bias = _with_bias(node.outputs[0], matrix.rows)
        result, gate = _with_gate(result)
        if not gate and (lookup := _lookup(matrix)):
            ids, rows = lookup
            matrix.settings["shared"] = 1
            beside = Builder(model.graph, rows.producer())
            replace(rows, *add_operation(beside, "lookup", {"ids": ids, **matrix.operands}, **matrix.settings))
        operands = {"x": inputs(node)[0], **matrix.operands, "bias": bias}
        replace(result, *add_operation(add, "linear", operands, **matrix.settings, **gate))


def look_up_natively(model: ir.Model) -> None:
    """Look up the rows of a quantized table that is not the head."""
    for add, node in to_rewrite(model, "Gather"):
        table, ids = inputs(node)
        if table.dtype == ir.DataType.UINT8 and table.is_initializer() and (rows := _dequantized(node)):
            (factors,) = made_by(made_by(rows, "Reshape")[0], "Mul")[1:]
            scales = made_by(before_casts(made_by(factors, "Unsqueeze")[0]), "Gather")[0]
            replace(rows, *add_operation(add, "lookup", {"ids": ids, "weight": table, "scales": scales}, bits=8))


def _dequantized(gather: ir.Node) -> ir.Value | None:
    """The float32 rows that `lower_to_nbits` makes of these bytes."""
    rows: ir.Value | None = gather.outputs[0]
    for op_type in ("Cast", "Sub", "Mul", "Reshape"):
        rows = only_consumer(rows, op_type)
    return rows


def _matrix(node: ir.Node) -> _Matrix:
    values, *others = map(before_casts, inputs(node)[1:])  # the kernels take half precision as it is
    settings = {"bits": attribute(node.outputs[0], "bits")} if others else {}
    operands = {"weight": values, "scales": None} | dict(zip(("scales", "zeros"), others, strict=False))
    return _Matrix(operands, settings, size(values, 0))


def _with_bias(product: ir.Value, width: int | None = None) -> tuple[ir.Value, ir.Value | None]:
    """The product after its bias, and the bias."""
    total = only_consumer(product, "Add")
    for term in made_by(total, "Add"):
        if total is not None and term.is_initializer() and len(weight(term).shape) == 1:
            return (total, term) if size(term, 0) == (width or size(total, -1)) else (product, None)
    return product, None


def _with_gate(packed: ir.Value) -> tuple[ir.Value, dict[str, str]]:
    """The gate of `packed`'s two halves and the setting that asks for it, if nothing else is done with `packed`."""
    gates = {only_consumer(half, GATE) for user in packed.consumers() for half in user.outputs}
    gated = gates.pop() if len(gates) == 1 and not packed.is_graph_output() else None
    if gated is not None and packed_input(gated, "silu", "gelu_tanh") is packed:
        return gated, {"gate": attribute(gated, "activation")}
    return packed, {}


def _lookup(matrix: _Matrix) -> tuple[ir.Value, ir.Value] | None:
    """The ids that are looked up in `matrix`, and their rows in float32."""
    table = matrix.operands["weight"]
    assert table is not None
    gathers = [user for user in table.consumers() if user.op_type == "Gather"]
    if len(gathers) != 1 or len(table.consumers()) != 2:
        return None
    rows: ir.Value | None = gathers[0].outputs[0]
    if matrix.operands["scales"] is not None:
        rows = _dequantized(gathers[0])
    elif table.dtype != ir.DataType.FLOAT:
        rows = only_consumer(rows, "Cast")
    return None if rows is None else (inputs(gathers[0])[1], rows)
