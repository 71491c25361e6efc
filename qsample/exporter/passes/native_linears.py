"""Projections as steps of the native kernels, with their biases and gates. They read the stock graph's own weights."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qsample.exporter.passes.chains import add_step, columns_of
from qsample.exporter.passes.editing import (
    Builder,
    attribute,
    inputs,
    made_by,
    nodes,
    only_consumer,
    prune,
    replace,
    size,
    weight,
)
from qsample.exporter.passes.experts import MERGE, experts_of, routed_input
from qsample.exporter.passes.linears import LINEAR
from qsample.exporter.passes.swiglu import is_silu


class _Matrix(NamedTuple):
    operands: dict[str, ir.Value | None]
    settings: dict[str, Any]
    rows: int


def pack_biases(model: ir.Model) -> int:
    """Add the biases of a packed projection before it is split."""
    count = 0
    for split in nodes(model.graph, "Split"):
        biased = [_with_bias(piece) for piece in split.outputs]
        if attribute(split.outputs[0], "axis") != -1 or all(bias is None for _, bias in biased):
            continue
        if any(piece.shape is None for piece, bias in biased if bias is None):
            continue
        joined = np.concatenate(
            [np.zeros(size(piece, -1), np.float32) if bias is None else weight(bias).numpy() for piece, bias in biased]
        )
        split.replace_input_with(0, Builder(model.graph, split)("Add", inputs(split)[0], joined))
        for piece, (total, _) in zip(split.outputs, biased, strict=True):
            if total is not piece:
                replace(total, piece)
        count += 1
    prune(model)
    return count


def route_natively(model: ir.Model) -> int:
    found = nodes(model.graph, MERGE)
    for node in found:
        (chosen, weights), matrices = node.inputs[:2], list(map(_matrix, experts_of(node)))
        operands = {"x": routed_input(node), "chosen": chosen, "weights": weights}
        for number, matrix in enumerate(matrices):
            operands |= {f"{name}.{number}": value for name, value in matrix.operands.items()}
        result, gate = _with_gate(node.outputs[0], matrices[0].rows) if weights is None else (node.outputs[0], {})
        settings = {"experts": len(matrices), **matrices[0].settings, **gate}
        replace(result, *add_step(Builder(model.graph, node), "experts", operands, **settings))
    prune(model)
    return len(found)


def project_natively(model: ir.Model) -> int:
    """Also looks tokens up in a table that is a projection too, which then is in memory once."""
    found = nodes(model.graph, "MatMulNBits") + nodes(model.graph, LINEAR)
    for node in found:
        add, matrix = Builder(model.graph, node), _matrix(node)
        result, bias = _with_bias(node.outputs[0], matrix.rows)
        result, gate = _with_gate(result, matrix.rows)
        if not gate and (lookup := _lookup(matrix)):
            ids, rows = lookup
            matrix.settings["shared"] = 1
            beside = Builder(model.graph, rows.producer())
            replace(rows, *add_step(beside, "lookup", {"ids": ids, **matrix.operands}, **matrix.settings))
        operands = {"x": inputs(node)[0], **matrix.operands, "bias": bias}
        replace(result, *add_step(add, "linear", operands, **matrix.settings, **gate))
    prune(model)
    return len(found)


def _stored(value: ir.Value) -> ir.Value:
    """The kernels take half precision as it is."""
    while source := made_by(value, "Cast"):
        value = source[0]
    return value


def _matrix(node: ir.Node) -> _Matrix:
    values, *scales = map(_stored, inputs(node)[1:])
    settings = {"bits": attribute(node.outputs[0], "bits")} if scales else {}
    return _Matrix({"weight": values, "scales": scales[0] if scales else None}, settings, size(values, 0))


def _with_bias(product: ir.Value, width: int | None = None) -> tuple[ir.Value, ir.Value | None]:
    """The product after its bias, and the bias."""
    total = only_consumer(product, "Add")
    for term in made_by(total, "Add"):
        if total is not None and term.is_initializer() and len(weight(term).shape) == 1:
            return (total, term) if size(term, 0) == (width or size(total, -1)) else (product, None)
    return product, None


def _with_gate(packed: ir.Value, width: int) -> tuple[ir.Value, dict[str, str]]:
    """The activated first half of `packed` times the second, if that is all that is done with it."""
    halves = [piece for user in packed.consumers() for piece in user.outputs]
    if [columns_of(half) for half in halves] != [(packed, 0), (packed, width // 2)] or packed.is_graph_output():
        return packed, {}
    (gate, up), product = halves, only_consumer(halves[1], "Mul")
    for factor in made_by(product, "Mul") if gate.shape == up.shape else ():
        assert product is not None
        if is_silu(factor, gate):
            return product, {"gate": "silu"}
        if made_by(factor, "Gelu") == [gate] and attribute(factor, "approximate") == "tanh":
            return product, {"gate": "gelu_tanh"}
    return packed, {}


def _lookup(matrix: _Matrix) -> tuple[ir.Value, ir.Value] | None:
    """The ids that are looked up in `matrix`, and their rows in float32."""
    table = matrix.operands["weight"]
    assert table is not None
    gathers = [user for user in table.consumers() if user.op_type == "Gather"]
    if len(gathers) != 1 or len(table.consumers()) != 2:
        return None
    rows: ir.Value | None = gathers[0].outputs[0]
    if matrix.operands["scales"] is not None:  # as `lower_to_nbits` spells it
        for op_type in ("Cast", "Sub", "Mul", "Reshape"):
            rows = only_consumer(rows, op_type)
    elif table.dtype != ir.DataType.FLOAT:
        rows = only_consumer(rows, "Cast")
    return None if rows is None else (inputs(gathers[0])[1], rows)
