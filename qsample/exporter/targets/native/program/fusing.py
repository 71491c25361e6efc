"""Rewrite a whole graph as native operations, by following what it does to one token in one slot.

That is a step like any other, so its result is right for every token. Only the operations with state look at a
token's neighbours, and those are native already.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from qsample.errors import first_line
from qsample.exporter.editing import FREQUENCIES, MODULE, UNPICKED, capacity, inputs, replace, size, weight
from qsample.exporter.passes.weights.module_rows import module_rows
from qsample.exporter.targets.native.chains import OPERATION, names_of
from qsample.exporter.targets.native.program.arithmetic import Arithmetic, kind_of
from qsample.exporter.targets.native.program.columns import EVERY_TOKEN, Columns, Emitter, Tensor, Unfusable
from qsample.exporter.targets.native.program.frequencies import frequencies_of
from qsample.nn.lm import PICK
from qsample.signature import BY_TOKEN, STAGE_INPUT

# Keys of a model's metadata.
UNFUSED = "qsample.unfused"  # why it keeps stock nodes
BOUNDED = "qsample.bounded"  # it reads a table that was made for the exported context, so it cannot go further
MODULES = "modules"  # a setting that only the writing of a program reads: where its matrix's rows came from, as JSON
# The operators that only move values, each with the inputs that are moved. The other inputs must be constants.
_MOVES: dict[str, Sequence[int]] = dict.fromkeys(
    ["Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape", "Slice", "Split"], (0,)
)
_MOVES |= dict.fromkeys(["Squeeze", "Tile", "Transpose", "Unsqueeze"], (0,))
_MOVES |= {"Concat": range(1 << 16), "Pad": (0, 2), "ScatterElements": (0, 2), "ScatterND": (0, 2), "Where": (1, 2)}
_OF_ONE_TOKEN = {"num_tokens": 1, "num_drafts": 0, "mask_index": -1}
_OF_THE_STEP = ("start_position", "num_tokens")
_BY_TOKEN = (
    "a",
    "b",
    "factor",
    "weights",
    "decay",
    "rate",
)  # operands with a row for each token, which may be constant


class _State(NamedTuple):
    """A tensor of retained state, which only native operations touch."""

    value: ir.Value
    writer: ir.Value | None = None  # the result of the operation that has written it in this step


def fuse_whole(model: ir.Model) -> None:
    """If any node has no native form, the graph stays as it is, and its metadata names the layer."""
    model.graph.sort()
    fuser = _Fuser(model)
    for node in list(model.graph):
        try:
            fuser.follow(node)
        except Exception as error:  # an operator may also be used in a way that its form here was not written for
            obstacle = error if isinstance(error, Unfusable) else f"following it failed: {first_line(error)}"
            layer = node.metadata_props.get(MODULE) or "the model"
            model.metadata_props[UNFUSED] = f"{layer} has a {node.op_type} with no fused form, since {obstacle}"
            return
    for old, new in fuser.named.items():
        replace(old, new)
    model.graph.sort()


class _Fuser:
    def __init__(self, model: ir.Model) -> None:
        self.model, self.emit = model, Emitter(model.graph)
        self.arithmetic = Arithmetic(self.emit)
        self.given = {str(value.name): value for value in model.graph.inputs}
        self.known: dict[ir.Value, Tensor | _State] = {}
        self.named: dict[ir.Value, ir.Value] = {}  # the values that something outside reads, and what replaces each
        self._angles: dict[tuple[ir.Value, ir.Value], Columns] = {}

    def follow(self, node: ir.Node) -> None:
        results = self._operation(node) if node.op_type == OPERATION else self._stock(node)
        self.known.update(zip(node.outputs, results if isinstance(results, list) else [results], strict=True))
        for old in node.outputs:
            if old.is_graph_output() or str(old.name).startswith(UNPICKED):
                self.named[old] = self._to_be_named(old)

    def _to_be_named(self, old: ir.Value) -> ir.Value:
        """A result that holds `old`, and that has no other name to keep."""
        if isinstance(found := self.read(old), _State):
            return found.value
        value = self.emit.operand(columns := self.emit.columns(found))
        if value.producer() is None or value in self.named.values():
            self.known[old] = columns = self.emit.copy(columns)
        return self.emit.operand(columns)

    def read(self, value: ir.Value) -> Any:
        if value not in self.known:
            self.known[value] = weight(value).numpy() if value.is_initializer() else self._input(value)
        return self.known[value]

    def _input(self, value: ir.Value) -> Tensor | _State:
        name = str(value.name)
        if name in _OF_ONE_TOKEN:
            return np.full((1, 1), _OF_ONE_TOKEN[name], np.int32)
        if name in ("input_ids", "start_position"):
            operands = {each: self.given[each] for each in ("input_ids", *_OF_THE_STEP)}
            return self.emit.call("ids" if name == "input_ids" else "positions", operands, (1, 1))[0].of_kind("i")
        if name in (STAGE_INPUT, *BY_TOKEN, "hidden_states") or name.startswith(UNPICKED):
            return self.emit.source(value, (1, 1, size(value, 2)), EVERY_TOKEN)
        return _State(value)

    def _stock(self, node: ir.Node) -> Any:
        op_type, first = node.op_type, node.inputs[0] if node.inputs else None
        settings = {name: each.value for name, each in node.attributes.items()}
        if node.domain or any(isinstance(each, ir.Graph) for each in settings.values()):
            raise Unfusable("the kernels have no such operation")
        if op_type == "Shape" and first is not None:
            return np.array(self._shape(first)[settings.get("start") : settings.get("end")], np.int64)
        if op_type == "Gather" and not settings.get("axis") and first is not None and first.is_initializer():
            ids = self.read(inputs(node)[1])
            if isinstance(ids, Columns) and len(weight(first).shape) == 2 and weight(first).dtype.is_floating_point():
                return self._look_up({"weight": first}, ids, size(first, 1), **self._modules("lookup", node, first))

        given: list[Any] = [None if value is None else self.read(value) for value in node.inputs]
        if any(isinstance(each, _State) for each in given):
            raise Unfusable("it works on retained state")
        varying = {place for place, each in enumerate(given) if isinstance(each, Columns)}
        if PICK in node.metadata_props:
            step = {name: self.given.get(name) for name in (*_OF_THE_STEP, "num_drafts")}
            step["mask_index"] = step["num_drafts"] and self.given["mask_index"]
            return self.emit.call("pick", {"x": given[0], **step}, given[0].shape)[0]
        if op_type == "CastLike":
            return self._cast_like(*given)
        if not varying:
            return self._evaluate(node, given)
        if varying <= set(moved := _MOVES.get(op_type, ())):
            return self._move(node, given, moved)
        if op_type.startswith("Gather") and isinstance(given[0], np.ndarray):
            self._note_table(len(given[0]))
        return self.arithmetic.form_of(op_type)(*given, **settings)

    def _shape(self, value: ir.Value) -> tuple[int, ...]:
        if isinstance(found := self.read(value), _State):
            return (1, *(size(value, axis) for axis in range(1, len(value.shape or ()))))
        return found.shape

    def _cast_like(self, x: Tensor, like: Tensor) -> Tensor:
        dtype = {"f": ir.DataType.FLOAT, "b": ir.DataType.BOOL}.get(kind_of(like), ir.DataType.INT64)
        return self.arithmetic.Cast(x, dtype) if isinstance(x, Columns) else x.astype(dtype.numpy())

    def _evaluate(self, node: ir.Node, given: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        proto = ir.serde.serialize_node(node)
        proto.input[:] = ["" if each is None else f"input_{place}" for place, each in enumerate(given)]
        feeds = {name: each for name, each in zip(proto.input, given, strict=True) if name}
        evaluator = ReferenceEvaluator(proto, opsets={"": self.model.opset_imports[""]})
        return [np.asarray(each) for each in evaluator.run(None, feeds)]

    def _move(self, node: ir.Node, given: list[Any], moved: Sequence[int]) -> list[Columns]:
        if node.op_type == "Pad" and (len(given) < 3 or given[2] is None):
            given = [*given[:2], np.array(0), *given[3:]]
        kind = next(each.kind for each in given if isinstance(each, Columns))
        numbers = [self.emit.columns(each).numbers if place in moved else each for place, each in enumerate(given)]
        if node.attributes.get_string("reduction", "none") != "none":
            raise Unfusable("it accumulates what it scatters")
        return [Columns(each, kind) for each in self._evaluate(node, numbers)]

    def _note_table(self, rows: int) -> None:
        if rows == capacity(self.model):
            self.model.metadata_props[BOUNDED] = ""

    def _look_up(self, table: dict[str, Any], ids: Columns, width: int, **settings: Any) -> Columns:
        self._note_table(size(table["weight"], 0))
        return self.emit.by_rows("lookup", {"x": ids[..., None], **table}, width, **settings)

    def _modules(self, kind: str, node: ir.Node, matrix: ir.Value) -> dict[str, str]:
        rows = module_rows(self.model, kind, node, matrix)
        return {MODULES: json.dumps(rows)} if any(name for name, _ in rows) else {}

    def _angles_of(self, cos: ir.Value, sin: ir.Value) -> Columns:
        if (cos, sin) not in self._angles:
            tables, positions = [self.read(cos), self.read(sin)], self.read(self.given["start_position"])
            width = 2 * tables[0].shape[1]
            if found := frequencies_of(tables[0], tables[1], json.loads(self.model.metadata_props[FREQUENCIES])):
                operands = {"x": positions, "frequencies": self.emit.add.constant(found[0])}
                angles = self.emit.call("angles", operands, (width,), scale=found[1])[0]
            else:
                angles = self._look_up({"weight": self.emit.add.constant(np.hstack(tables))}, positions, width)
            self._angles[cos, sin] = angles
        return self._angles[cos, sin]

    def _operation(self, node: ir.Node) -> list[Columns | _State]:
        """The same operation, on operands that are rows of one token."""
        names, outputs = names_of(node)
        settings: dict[str, Any] = {name: each.value for name, each in node.attributes.items()}
        kind, old = settings.pop("kind"), dict(zip(names, inputs(node), strict=True))
        operands = {name: self._operand(name, value) for name, value in old.items() if name not in ("cos", "sin")}
        if "cos" in old:
            operands["angles"] = self._angles_of(old["cos"], old["sin"])
        if kind == "attention" and (writer := self.read(old["key_cache"]).writer):
            operands |= {"writer": writer, "key_cache": None, "value_cache": None}
        if kind == "rotate":
            operands["start_position"], settings["size"] = None, operands["x"].shape[-1]
        if kind == "experts":
            operands["choices"] = operands.pop("chosen")

        width = _result_width(kind, operands, settings)
        if kind in ("linear", "lookup"):
            settings |= self._modules(kind, node, old["weight"])
        if kind == "lookup":
            return [self._look_up(operands, operands.pop("ids"), width, **settings)]
        if kind in ("linear", "norm", "gate"):
            return [self.emit.by_rows(kind, operands, width, **settings)]
        like = next(each for each in operands.values() if isinstance(each, Columns))
        leading = like.shape[:-1] if kind != "experts" else operands["choices"].shape[: 1 if "weights" in old else 2]
        result, successors = self.emit.call(kind, operands, (*leading, width), outputs, **settings)
        return [result, *(_State(each, self.emit.operand(result)) for each in successors)]

    def _operand(self, name: str, value: ir.Value) -> Any:
        if name in _BY_TOKEN:
            return self.emit.columns(self.read(value))
        if value.is_initializer() or name in _OF_THE_STEP:
            return value
        found = self.read(value)
        if isinstance(found, np.ndarray):
            return self.emit.add.constant(found)
        return found.value if isinstance(found, _State) else found


def _result_width(kind: str, operands: dict[str, Any], settings: dict[str, Any]) -> int:
    if kind == "lookup":
        _, *sizes = weight(operands["weight"]).shape.numpy()
        return int(np.prod(sizes)) * 8 // settings.get("bits", 8)
    if kind in ("linear", "experts"):
        return size(operands.get("weight") or operands["weight.0"], 0) // (2 if "gate" in settings else 1)
    if kind == "attention":
        return settings["heads"] * settings["size"]
    if kind == "convolve":
        return size(operands["taps"], 1)
    return settings["width"] if kind == "gate" else operands[{"recur": "value", "add": "a"}.get(kind, "x")].shape[-1]
