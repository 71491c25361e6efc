"""Spell projections and embedding lookups whose weights are quantized."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch

from qsample.exporter.passes.editing import MICROSOFT, Builder, inputs, prune, replace, weight
from qsample.exporter.quantize.rounding import Quantized

Parts = Sequence[Quantized]  # one matrix, or several packed on top of each other
Table = Mapping[str, Parts]  # by the name of the initializer that they replace
INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy_level


def find_quantized(model: ir.Model, by_address: Mapping[int, Quantized]) -> dict[str, Parts]:
    matrices = {name: weight(v) for name, v in model.graph.initializers.items() if len(weight(v).shape) == 2}
    addresses = {name: tensor.numpy().ctypes.data for name, tensor in matrices.items()}
    return {name: [by_address[address]] for name, address in addresses.items() if address in by_address}


def _values(parts: Parts) -> np.ndarray:
    kind = np.int8 if parts[0].values.dtype == torch.int8 else ml_dtypes.float8_e4m3fn
    return np.concatenate([part.values.view(torch.int8).numpy() for part in parts]).view(kind)


def unsigned(parts: Parts) -> np.ndarray:
    """With the midpoint as zero."""
    values = _values(parts).view(np.uint8)
    values += 1 << (parts[0].bits - 1)
    return values


def centred(add: Builder, unsigned_bytes: ir.Value) -> ir.Value:
    return add("Sub", add("Cast", unsigned_bytes, to=int(ir.DataType.FLOAT)), np.float32(128))


def _as(add: Builder, constant: ir.Value, dtype: ir.DataType) -> ir.Value:
    return constant if constant.dtype == dtype else add("Cast", constant, to=int(dtype))


def stacked_scales(parts: Parts) -> np.ndarray:
    return np.concatenate([part.scales.numpy() for part in parts])


def lazy(make: Callable[[], np.ndarray], dtype: ir.DataType, *shape: int) -> ir.TensorProtocol:
    return ir.LazyTensor(lambda: ir.Tensor(np.ascontiguousarray(make()), dtype), dtype, ir.Shape(shape))


def _users(model: ir.Model, table: Table) -> list[tuple[ir.Node, ir.Value, str]]:
    """Each node that reads a quantized weight, its other input, and the weight's name."""
    return [
        (node, inputs(node)[1 - index], name) for name in table for node, index in model.graph.initializers[name].uses()
    ]


def lower_standard(model: ir.Model, table: Table) -> None:
    """`DequantizeLinear` straight into `MatMul`, which runtimes fuse. That needs the matrix stored as [in, out]."""

    users = _users(model, table)
    # TensorRT lets nothing but DequantizeLinear read an int8 constant, so a table that is looked up is unsigned.
    looked_up = {name for node, _, name in users if node.op_type == "Gather"}

    @cache
    def stored(name: str) -> tuple[ir.Value, ir.Value]:
        parts, add = table[name], Builder(model.graph)
        rows, columns = weight(model.graph.initializers[name]).shape.numpy()
        scales = np.ascontiguousarray(stacked_scales(parts).T)
        if name in looked_up:
            values = lazy(lambda: unsigned(parts).T, ir.DataType.UINT8, columns, rows)
        elif parts[0].values.dtype == torch.int8:
            kind = ir.DataType.INT4 if parts[0].bits == 4 else ir.DataType.INT8
            values = lazy(lambda: _values(parts).T.astype(kind.numpy(), copy=False), kind, columns, rows)
        else:
            values, scales = lazy(lambda: _values(parts).T, ir.DataType.FLOAT8E4M3FN, columns, rows), scales[0]
        return add.constant(values, f"{name}.values"), add.constant(scales, f"{name}.scales")

    for node, x, name in users:
        add, block, (values, scales) = Builder(model.graph, node), table[name][0].block, stored(name)
        dtype = weight(model.graph.initializers[name]).dtype
        if node.op_type == "Gather":  # a token's embedding is one column, so the table is never dequantized whole
            picked = add("Cast", centred(add, add("Gather", values, x, axis=1)), to=int(dtype))
            scales = add.constant(
                ir.Tensor(weight(scales).numpy())
            )  # ONNX Runtime fuses no head whose scales are shared
            picked, by = (add("Transpose", t, perm=[1, 2, 0]) for t in (picked, add("Gather", scales, x, axis=1)))
            picked = add("Reshape", picked, [0, 0, -1, block])
            result = add(
                "Reshape", add("Mul", picked, add("Unsqueeze", add("Cast", by, to=int(dtype)), [3])), [0, 0, -1]
            )
        else:
            if name in looked_up:  # a tied head: runtimes fold this when they load the graph
                values = add("Cast", centred(add, values), to=int(ir.DataType.INT8))
            layout: dict[str, Any] = {"axis": 1} if len(weight(scales).shape) == 1 else {"axis": 0, "block_size": block}
            result = add("MatMul", x, add("DequantizeLinear", values, _as(add, scales, dtype), **layout))
        replace(node.outputs[0], result)
    prune(model)


def lower_for_onnxruntime(model: ir.Model, table: Table) -> None:
    """`MatMulNBits`, which multiplies by the packed weights directly."""

    @cache
    def stored(name: str) -> tuple[ir.Value, ir.Value]:
        parts, add = table[name], Builder(model.graph)
        bits, block, scales = parts[0].bits, parts[0].block, stacked_scales(parts)

        def packed() -> np.ndarray:
            values = unsigned(parts)
            return (values if bits == 8 else values[:, 0::2] | values[:, 1::2] << 4).reshape(*scales.shape, -1)

        if parts[0].values.dtype == torch.int8:
            values = lazy(packed, ir.DataType.UINT8, *scales.shape, block * bits // 8)
        else:
            values = lazy(lambda: _values(parts), ir.DataType.FLOAT8E4M3FN, len(scales), block)
        return add.constant(values, f"{name}.values"), add.constant(scales, f"{name}.scales")

    for node, x, name in _users(model, table):
        add, first, (values, scales) = Builder(model.graph, node), table[name][0], stored(name)
        sizes = {"bits": first.bits, "block_size": first.block, "domain": MICROSOFT}
        if node.op_type == "Gather":
            # Gathering the bytes first works on the very tensor that a tied head multiplies by.
            picked = centred(add, add("Gather", values, x))
            by = add("Cast", add("Gather", scales, x), to=int(ir.DataType.FLOAT))
            result = add("Reshape", add("Mul", picked, add("Unsqueeze", by, [3])), [0, 0, -1])
        elif first.values.dtype != torch.int8:  # no CPU kernel for fp8: this becomes float32 when it is loaded
            matrix = add("Mul", add("Cast", values, to=int(ir.DataType.FLOAT)), scales)
            result = add("FusedMatMul", x, matrix, transB=1, domain=MICROSOFT)
        else:
            shape = {"N": weight(scales).shape[0], "K": first.values.shape[1]}
            scales = _as(add, scales, ir.DataType.FLOAT)
            result = add("MatMulNBits", x, values, scales, accuracy_level=INT8_ACTIVATIONS, **shape, **sizes)
        replace(node.outputs[0], result)
    prune(model)
