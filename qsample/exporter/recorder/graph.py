"""The graph being written: its nodes, constants and subgraphs."""

import inspect
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from qsample.exporter.recorder.scope import current_scope
from qsample.exporter.recorder.symbol import (
    LoweringError,
    Operand,
    Symbol,
    example_shapes,
    examples_of,
    onnx_type,
    require,
)
from qsample.nn import primitives

Body = Callable[..., Sequence[Operand]]
_signature = cache(inspect.signature)


class Recorder:
    def __init__(self, graph: ir.Graph, prefix: str, lowerings: dict[str, Callable[..., Any]]) -> None:
        self._lowerings = lowerings
        self._root, self.opsets = graph, graph.opset_imports
        self._graph = graph  # the root, or the body of an If or a Loop
        self._prefix = prefix
        self._constants: dict[Hashable, ir.Value] = {}
        self._emitted: dict[Hashable, Sequence[ir.Value]] = {}
        self._numbers = itertools.count(1)

    def apply(self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record one call of a torch function."""
        try:
            require(name in self._lowerings, "it has no ONNX lowering")
            _check_arguments(lowering := self._lowerings[name], args, kwargs)
            first, second = (_run_example(index, function, args, kwargs) for index in range(2))
            if isinstance(first, Tensor):
                result = Symbol(self, ir.Value(), (first, second))
                return Symbol(self, lowering(self, result, *args, **kwargs), result.examples)
            values = lowering(self, first, *args, **kwargs)
            return type(first)([Symbol(self, v, pair) for v, *pair in zip(values, first, second, strict=True)])
        except LoweringError as error:
            raise LoweringError(f"cannot record {name} in {current_scope()}: {error}") from error

    def value(self, x: Any, dtype: torch.dtype | None = None) -> ir.Value:
        """Put `x` in the graph, as `dtype` if one is given. Python integers and their lists default to int64."""
        if isinstance(x, ir.Value):
            return x
        if not isinstance(x, Symbol):
            return self._constant(torch.as_tensor(x, dtype=dtype))
        if dtype is None or dtype == x.dtype:
            return x.value
        return self.op("Cast", x.value, to=int(onnx_type(dtype)))

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.ops(op_type, inputs, attributes, 1)[0]

    def ops(self, op_type: str, inputs: Sequence[Any], attributes: dict[str, Any], count: int) -> Sequence[ir.Value]:
        """Add a node and return its `count` outputs. An equal node that is in scope is used again."""
        values = [None if x is None else self.value(x) for x in inputs]
        key = (op_type, *values, *attributes.items(), count)
        if key not in self._emitted:
            self._emitted[key] = self._append(op_type, values, attributes, count)
        return self._emitted[key]

    def branch(self, condition: Symbol, yes: Body, no: Body) -> tuple[Symbol, ...]:
        with self._subgraph([]) as then_branch:
            results = self.set_outputs(yes())
        with self._subgraph([]) as else_branch:
            alternatives = self.set_outputs(no())
        _check_alike(results, alternatives, "both sides of a branch")
        attributes = {"then_branch": then_branch, "else_branch": else_branch}
        values = self.ops("If", [self.value(condition, torch.bool)], attributes, len(results))
        return self._like(values, results)

    def while_any(self, flags: Any, carried: Sequence[Operand], body: Body) -> tuple[Symbol, ...]:
        require(flags.dtype == torch.bool, f"the flags of the loop in {current_scope()} must be boolean")
        start = [flags, *carried]
        like_inputs = [torch.tensor(0), torch.tensor(True), *start]  # Loop's own counter and condition come first
        inputs = [ir.Value(name=self._name("carried")) for _ in like_inputs]
        state = self._like(inputs, like_inputs)[2:]
        with self._subgraph(inputs) as graph:
            next_state: Sequence[Any] = body(*state)
            _check_alike(state, next_state, "a loop's state before and after its body")
            self.set_outputs([primitives.anywhere(next_state[0]), *next_state])
        values = self.ops("Loop", [None, primitives.anywhere(flags), *start], {"body": graph}, len(start))
        return self._like(values, start)[1:]

    def set_outputs(self, results: Sequence[Operand]) -> tuple[Symbol, ...]:
        """Make `results` the outputs of the current graph, which must compute each of them itself, once."""
        for result in results:
            value = self.value(result)
            if value.producer() is None or value.graph is not self._graph or value.is_graph_output():
                (value,) = self._append("Identity", [value], {}, 1)
            self._graph.outputs.append(value)
        return self._like(self._graph.outputs, results)

    def _like(self, values: Sequence[ir.Value], operands: Sequence[Operand]) -> tuple[Symbol, ...]:
        return tuple(Symbol(self, value, examples_of(x)) for value, x in zip(values, operands, strict=True))

    def _append(
        self, op_type: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any], count: int
    ) -> Sequence[ir.Value]:
        name = self._name(op_type)
        outputs = [ir.Value(name=f"{name}_out{index}") for index in range(count)]
        self._graph.append(ir.node(op_type, inputs, attributes, outputs=outputs, name=name))
        return outputs

    def _constant(self, tensor: Tensor) -> ir.Value:
        array = tensor.detach().numpy().copy()
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = ir.val(self._name("constant"), const_value=ir.tensor(array))
            self._root.register_initializer(self._constants[key])
        return self._constants[key]

    @contextmanager
    def _subgraph(self, inputs: Sequence[ir.Value]) -> Iterator[ir.Graph]:
        outer_graph, outer_emitted = self._graph, self._emitted
        self._graph = ir.Graph(inputs, [], nodes=[], name=self._name("graph"))
        self._emitted = dict(outer_emitted)
        yield self._graph
        self._graph, self._emitted = outer_graph, outer_emitted

    def _name(self, kind: str) -> str:
        return f"{self._prefix}/{current_scope()}/{kind}_{next(self._numbers)}"


def _check_arguments(lowering: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    try:
        _signature(lowering).bind("recorder", "result", *args, **kwargs)
    except TypeError as error:
        raise LoweringError(f"its lowering does not take these arguments ({error})") from error


def _run_example(index: int, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = pytree.tree_map_only(Symbol, lambda symbol: symbol.examples[index], (args, kwargs))
    try:
        return function(*args, **kwargs)
    except (IndexError, RuntimeError, TypeError) as error:
        raise LoweringError(f"it fails for some size of the dynamic axes ({error})") from error


def _check_alike(first: Sequence[Operand], second: Sequence[Operand], what: str) -> None:
    ours, theirs = ([(x.dtype, example_shapes(x)) for x in side] for side in (first, second))
    require(ours == theirs, f"{what} must have the same types and shapes, in {current_scope()}")
