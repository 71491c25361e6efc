"""Write the sampler's ONNX graph by running its `forward` on stand-ins for tensors.

`torch.onnx.export` (2.13) spends half a minute retracing the sampler's control flow, then fails on a `Loop` inside a
`Loop`. It does export the sampler without control flow, and a test holds that export and this one equal.

A stand-in carries two real example tensors whose dynamic axes differ. torch itself therefore supplies every result's
type and shape, and an axis is static exactly when the two examples agree on it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor
from torch.utils import _pytree as pytree

from qsample.exporter.lowerings import LOWERINGS, onnx_type
from qsample.nn import Sampler, primitives
from qsample.signature import Port


class Symbol:
    """Stands in for a tensor, and adds a node to the graph for each thing done to it."""

    device = torch.device("cpu")

    def __init__(self, recorder: "Recorder", value: ir.Value, examples: Sequence[Tensor]) -> None:
        self.recorder, self.value, self.examples = recorder, value, examples
        self.dtype = examples[0].dtype
        self.shape = tuple(a if a == b else None for a, b in zip(examples[0].shape, examples[1].shape, strict=True))
        if value.type is None:
            value.type, value.shape = ir.TensorType(onnx_type(self.dtype)), ir.Shape(self.shape)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = next(leaf.recorder for leaf in pytree.tree_leaves(args) if isinstance(leaf, Symbol))
        if function.__name__ in ("branch", "while_any"):
            return getattr(recorder, function.__name__)(*args)
        return recorder.apply(function.__name__, function, args, kwargs or {})

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in LOWERINGS:
            raise AttributeError(f"no ONNX lowering for Tensor.{name}")
        return _method(name).__get__(self)

    def __bool__(self) -> bool:
        raise TypeError("a Python `if` on a tensor would be frozen into the graph: use primitives.branch")


def _method(name: str) -> Any:
    return lambda self, *args, **kwargs: self.recorder.apply(name, getattr(Tensor, name), (self, *args), kwargs)


for _name in LOWERINGS:
    if _name.startswith("__"):
        setattr(Symbol, _name, _method(_name))


class Recorder:
    def __init__(self, graph: ir.Graph) -> None:
        self.root = self.graph = graph
        self._constants: dict[Any, ir.Value] = {}
        self._emitted: dict[Any, Sequence[ir.Value]] = {}
        self._count = 0

    def apply(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def run(example: int) -> Any:
            return function(*pytree.tree_map_only(Symbol, lambda symbol: symbol.examples[example], args), **kwargs)

        first, second = run(0), run(1)
        if isinstance(first, Tensor):
            result = Symbol(self, ir.Value(), (first, second))
            return Symbol(self, LOWERINGS[name](self, result, *args, **kwargs), result.examples)
        values = LOWERINGS[name](self, None, *args, **kwargs)
        return type(first)([Symbol(self, v, pair) for v, *pair in zip(values, first, second, strict=True)])

    def value(self, x: Any, dtype: torch.dtype | None = None) -> ir.Value:
        """`x` in the graph, as `dtype` if one is given. Python integers and lists of them default to int64."""
        if isinstance(x, ir.Value):
            return x
        if isinstance(x, Symbol):
            return x.value if dtype in (None, x.dtype) else self.op("Cast", x.value, to=int(onnx_type(dtype)))
        array = np.asarray(torch.as_tensor(x, dtype=dtype).numpy())
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = ir.val(self._name("constant"), const_value=ir.tensor(array))
            self.root.register_initializer(self._constants[key])
        return self._constants[key]

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.ops(op_type, inputs, attributes, 1)[0]

    def ops(self, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], count: int) -> Sequence[ir.Value]:
        values = [None if x is None else self.value(x) for x in inputs]
        key = (op_type, *values, *attributes.items(), count)
        if key not in self._emitted:
            outputs = [ir.Value(name=self._name(op_type)) for _ in range(count)]
            self.graph.append(ir.node(op_type, values, attributes, outputs=outputs, name=self._name("node")))
            self._emitted[key] = outputs
        return self._emitted[key]

    def branch(self, condition: Symbol, yes: Any, no: Any) -> tuple[Symbol, ...]:
        with self._subgraph([]) as then_branch:
            results = self._returned(yes())
        with self._subgraph([]) as else_branch:
            self._returned(no())
        values = self.ops("If", [condition], {"then_branch": then_branch, "else_branch": else_branch}, len(results))
        return tuple(Symbol(self, value, result.examples) for value, result in zip(values, results, strict=True))

    def while_any(self, flags: Any, carried: Sequence[Any], body: Any) -> tuple[Symbol, ...]:
        start = [flags, *carried]
        examples = [x.examples if isinstance(x, Symbol) else (x, x) for x in start]
        counters = [(torch.tensor(0),) * 2, (torch.tensor(True),) * 2]
        inputs = [Symbol(self, ir.Value(name=self._name("carried")), pair) for pair in counters + examples]
        with self._subgraph([symbol.value for symbol in inputs]) as graph:
            state = body(*inputs[2:])
            self._returned([primitives.anywhere(state[0]), *state])
        values = self.ops("Loop", [None, primitives.anywhere(flags), *start], {"body": graph}, len(start))
        return tuple(Symbol(self, value, pair) for value, pair in zip(values, examples, strict=True))[1:]

    def _returned(self, results: Sequence[Any]) -> Sequence[Any]:
        """Make `results` the outputs of the current graph, which must compute each of them itself, once."""
        for result in results:
            value = result.value
            if value.producer() is None or value.graph is not self.graph or value.is_graph_output():
                value = self.op("Identity", value)
                self._emitted.popitem()
            self.graph.outputs.append(Symbol(self, value, result.examples).value)
        return results

    @contextmanager
    def _subgraph(self, inputs: Sequence[ir.Value]) -> Iterator[ir.Graph]:
        outer, emitted = self.graph, self._emitted
        self.graph, self._emitted = ir.Graph(inputs, [], nodes=[], name=self._name("graph")), dict(emitted)
        yield self.graph
        self.graph, self._emitted = outer, emitted

    def _name(self, kind: str) -> str:
        self._count += 1
        return f"sampler/{kind}_{self._count}"


def declare(value: ir.Value, port: Port) -> ir.Value:
    value.name, value.shape = port.name, ir.Shape(port.shape)
    value.type = ir.TensorType(onnx_type(getattr(torch, port.dtype)))
    return value


def record(sampler: Sampler, sizes: dict[str, int], *, opset: int, lanes: int) -> ir.Model:
    """The sampler's graph. `sizes` names the axes to make static."""
    signature = sampler.signature.fixed(sizes)
    inputs = [declare(ir.Value(), port) for port in signature.graph_inputs]
    recorder = Recorder(ir.Graph(inputs, [], nodes=[], opset_imports={"": opset}, name="qsample"))
    feeds = {
        port.name: Symbol(recorder, value, [_example(port, size) for size in (2, 3)])
        for port, value in zip(signature.graph_inputs, inputs, strict=True)
    }
    results = sampler(feeds, lanes)
    recorder._returned([results[port.name] for port in signature.graph_outputs])
    for value, port in zip(recorder.root.outputs, signature.graph_outputs, strict=True):
        declare(value, port)
    model = ir.Model(recorder.root, ir_version=10, producer_name="qsample")
    return RemoveUnusedNodesPass()(model).model


def _example(port: Port, size: int) -> Tensor:
    shape = [size if isinstance(axis, str) else axis for axis in port.shape]
    return torch.full(shape, port.neutral or 0, dtype=getattr(torch, port.dtype))
