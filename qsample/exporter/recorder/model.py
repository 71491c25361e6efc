"""From a module and its signature to an ONNX model."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor

from qsample.exporter.recorder.graph import Recorder
from qsample.exporter.recorder.symbol import LoweringError, Symbol, onnx_type
from qsample.signature import Port, Signature


class Recordable(Protocol):
    """A torch module whose `forward(inputs, lanes)` takes and returns the tensors that its signature names."""

    @property
    def signature(self) -> Signature: ...

    def __call__(self, inputs: Mapping[str, Any], lanes: int, /) -> Mapping[str, Any]: ...


def record(module: Recordable, sizes: dict[str, int], *, opset: int, lanes: int) -> ir.Model:
    """Write the module's graph, in which the axes named in `sizes` are static."""
    signature = module.signature.fixed(sizes)
    inputs = [declare(ir.Value(), port) for port in signature.graph_inputs]
    graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": opset}, name="qsample")
    recorder = Recorder(graph, prefix=type(module).__name__.lower())

    example_sizes = _example_sizes(signature.graph_inputs)
    feeds = {}
    for port, value in zip(signature.graph_inputs, inputs, strict=True):
        examples = [_example(port, each) for each in example_sizes]
        feeds[port.name] = Symbol(recorder, value, examples)

    results = module(feeds, lanes)
    outputs = recorder.set_outputs([results[port.name] for port in signature.graph_outputs])
    for output, port in zip(outputs, signature.graph_outputs, strict=True):
        _check_output(output, port)
        declare(output.value, port)

    model = ir.Model(graph, ir_version=10, producer_name="qsample")
    return RemoveUnusedNodesPass()(model).model


def declare(value: ir.Value, port: Port) -> ir.Value:
    """Give `value` the port's name, shape and type."""
    value.name = port.name
    value.shape = ir.Shape(port.shape)
    value.type = ir.TensorType(onnx_type(getattr(torch, port.dtype)))
    return value


def _example_sizes(ports: Sequence[Port]) -> list[dict[str, int]]:
    """Two sets of sizes for the dynamic axes: ones, so that no clipped slice looks static, then distinct primes."""
    axes = dict.fromkeys(axis for port in ports for axis in port.shape if isinstance(axis, str))
    return [dict.fromkeys(axes, 1), dict(zip(axes, _primes(), strict=False))]


def _primes() -> Iterator[int]:
    for number in itertools.count(2):
        if all(number % divisor for divisor in range(2, number)):
            yield number


def _example(port: Port, sizes: dict[str, int]) -> Tensor:
    shape = [sizes[axis] if isinstance(axis, str) else axis for axis in port.shape]
    return torch.full(shape, port.neutral or 0, dtype=getattr(torch, port.dtype))


def _check_output(output: Symbol, port: Port) -> None:
    fits = len(output.shape) == len(port.shape) and all(
        isinstance(declared, str) or declared == size for declared, size in zip(port.shape, output.shape, strict=True)
    )
    if not fits or output.dtype != getattr(torch, port.dtype):
        raise LoweringError(f"{port.name} is {output.dtype} {output.shape}, but is declared {port.dtype} {port.shape}")
