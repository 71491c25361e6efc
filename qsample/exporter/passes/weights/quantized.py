"""Mark the weights that are quantized, and what the passes that spell them share."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir
import torch

from qsample.errors import QsampleError
from qsample.exporter.editing import Builder, inputs, weight
from qsample.exporter.quantize.model import Origin, Table
from qsample.exporter.quantize.rounding import Quantized

Parts = Sequence[Quantized]  # one matrix, or several packed on top of each other
# Keys of an initializer's `meta`.
ORIGIN = "qsample.origin"  # the quantize.model.Origin of its values
IS_TABLE = "qsample.table"  # whether the model looks rows up in it
PARTS = "qsample.parts"  # what stands for it, if it is quantized


class Reader(NamedTuple):
    """A `Linear` or a `Gather` of a quantized weight."""

    node: ir.Node
    x: ir.Value  # its other input
    matrix: ir.Value
    parts: Parts


def mark_quantized(model: ir.Model, table: Table) -> None:
    found = set()
    for value in model.graph.initializers.values():
        quantized = table.get(value.meta.get(ORIGIN) or Origin(""))
        if quantized is not None and weight(value).shape.numpy() == quantized.values.shape:
            value.meta[PARTS] = [quantized]
            value.meta[IS_TABLE] = any(user.op_type == "Gather" for user in value.consumers())
            found.add(id(quantized))
    if lost := [origin.parameter for origin, quantized in table.items() if id(quantized) not in found]:
        raise QsampleError(f"{lost[0]} cannot be quantized, as the model does more than multiply by it or look it up")


def quantized_weights(model: ir.Model) -> dict[ir.Value, Parts]:
    return {value: value.meta[PARTS] for value in model.graph.initializers.values() if PARTS in value.meta}


def readers(model: ir.Model) -> list[Reader]:
    return [
        Reader(node, inputs(node)[1 - index], matrix, parts)
        for matrix, parts in quantized_weights(model).items()
        for node, index in matrix.uses()
    ]


def stacked_values(parts: Parts) -> np.ndarray:
    kind = np.int8 if parts[0].values.dtype == torch.int8 else ml_dtypes.float8_e4m3fn
    return np.concatenate([part.values.view(torch.int8).numpy() for part in parts]).view(kind)


def unsigned(parts: Parts) -> np.ndarray:
    """The stacked values as unsigned bytes, whose midpoint stands for zero."""
    values = stacked_values(parts).view(np.uint8)
    values += 1 << (parts[0].bits - 1)
    return values


def packed(parts: Parts) -> np.ndarray:
    """The unsigned values, two to a byte if they have four bits."""
    return _in_bytes(unsigned(parts), parts[0].bits)


def stacked_zeros(parts: Parts) -> np.ndarray | None:
    zeros = [part.zeros.numpy() for part in parts if part.zeros is not None]
    return np.concatenate(zeros) if zeros else None


def packed_zeros(parts: Parts) -> np.ndarray | None:
    """The zero points as `MatMulNBits` takes them: like the values, with each row filled up to whole bytes."""
    if (zeros := stacked_zeros(parts)) is None:
        return None
    bits = parts[0].bits
    filled = np.pad(zeros, [(0, 0), (0, zeros.shape[1] % (8 // bits))])
    return np.ascontiguousarray(_in_bytes(filled.view(np.uint8) + np.uint8(1 << (bits - 1)), bits))


def _in_bytes(values: np.ndarray, bits: int) -> np.ndarray:
    return values[:, 0::2] | values[:, 1::2] << 4 if bits == 4 else values


def centred(add: Builder, unsigned_bytes: ir.Value) -> ir.Value:
    return add("Sub", add("Cast", unsigned_bytes, to=int(ir.DataType.FLOAT)), np.float32(128))


def stacked_scales(parts: Parts) -> np.ndarray:
    return np.ascontiguousarray(np.concatenate([part.scales.numpy() for part in parts]))


def lazy(make: Callable[[], np.ndarray], dtype: ir.DataType, *shape: int) -> ir.TensorProtocol:
    return ir.LazyTensor(lambda: ir.Tensor(np.ascontiguousarray(make()), dtype), dtype, ir.Shape(shape))
