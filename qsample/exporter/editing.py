"""Reading and editing an onnx_ir graph: the vocabulary that the passes share."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

MICROSOFT = "com.microsoft"
SWAP_HEADS = [0, 2, 1, 3]  # between [B, S, heads, size] and [B, heads, S, size]
MODULE = "qsample.module"  # marks a node with the path of the module that it came from
PLACE = "qsample.place"  # marks a node of a user's processor with the name of its file, and its line
CAPACITY = "qsample.capacity"  # marks a model with C: how many positions a step can reach, padding included
FREQUENCIES = "qsample.frequencies"  # marks a model with those of all its rotary embeddings, as a JSON list
UNPICKED = "unpicked_"  # how the names begin of the tensors that a scoring graph reads
_serial = itertools.count()


def nodes(graph: ir.Graph, op_type: str) -> list[ir.Node]:
    return [node for node in graph if node.op_type == op_type]


def inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def made_by(value: ir.Value | None, op_type: str) -> list[ir.Value]:
    """The inputs of the `op_type` node that makes `value`, or [] if something else does."""
    node = None if value is None else value.producer()
    return inputs(node) if node is not None and node.op_type == op_type else []


def before_casts(value: ir.Value) -> ir.Value:
    return before_casts(source[0]) if (source := made_by(value, "Cast")) else value


def attribute(value: ir.Value, name: str) -> Any:
    """An attribute of the node that makes `value`."""
    node = value.producer()
    found = None if node is None else node.attributes.get(name)
    return None if found is None else list(found.value) if isinstance(found.value, list | tuple) else found.value


def only_consumer(value: ir.Value | None, op_type: str) -> ir.Value | None:
    """The result of the `op_type` node that is `value`'s one use."""
    users = () if value is None else value.consumers()
    return users[0].outputs[0] if len(users) == 1 and users[0].op_type == op_type else None


def constant(value: ir.Value) -> Any:
    """A small constant as a Python number or list, else None."""
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None or tensor.size > 16 else tensor.numpy().tolist()


def size(value: ir.Value, axis: int) -> int:
    """The length of a static axis."""
    assert value.shape is not None
    return int(str(value.shape[axis]))


def columns_of(value: ir.Value) -> tuple[ir.Value, int]:
    """The tensor that `value` is a run of columns of, and the first of those columns. It may be `value` itself."""
    node, rank = value.producer(), len(value.shape or ())
    if node is not None and node.op_type == "Split" and attribute(value, "axis") in (-1, rank - 1):
        earlier = node.outputs[: value.index()]
        if all(each.shape is not None for each in earlier):
            return inputs(node)[0], sum(size(each, -1) for each in earlier)
    if len(given := made_by(value, "Slice")) >= 4:
        (start, _, axes, *steps) = map(constant, given[1:])
        if axes in ([-1], [rank - 1]) and steps in ([], [[1]]) and start and start[0] >= 0:
            return given[0], start[0]
    return value, 0


def capacity(model: ir.Model) -> int:
    return int(model.metadata_props[CAPACITY])


def graph_input(graph: ir.Graph, name: str) -> ir.Value:
    return next(value for value in graph.inputs if value.name == name)


def count_rows_by_ids(graph: ir.Graph) -> None:
    """torch reads the batch size from any input, such as a cache that is about to go or to change its shape."""
    for node in nodes(graph, "Shape"):
        if inputs(node)[0].is_graph_input() and attribute(node.outputs[0], "end") == 1:
            node.replace_input_with(0, graph_input(graph, "input_ids"))


def step_width(add: "Builder") -> ir.Value:
    """The step's number of tokens in each row, S, as an int64 scalar."""
    return add("Gather", add("Shape", graph_input(add.graph, "input_ids")), 1)


def columns(add: "Builder") -> ir.Value:
    """The int32 numbers 0, 1, 2 and so on [S], one for each column of a step's `input_ids`."""
    return add("Cast", add("Range", 0, step_width(add), 1), to=int(ir.DataType.INT32))


def cast(add: "Builder", value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
    """Convert `value` to `dtype`, with no node if it is known to have that type already."""
    return value if dtype is None or value.dtype == dtype else add("Cast", value, to=int(dtype))


def weight(value: ir.Value) -> ir.TensorProtocol:
    assert value.const_value is not None, f"{value.name} is not a weight"
    return value.const_value


class Builder:
    """Adds nodes to `graph`, before `anchor` or else at the end."""

    def __init__(self, graph: ir.Graph, anchor: ir.Node | None = None) -> None:
        self.graph, self.anchor = graph, anchor

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.many(op_type, 1, *inputs, **attributes)[0]

    def many(self, op_type: str, count: int, *inputs: Any, domain: str = "", **attributes: Any) -> Sequence[ir.Value]:
        """Add a node with `count` outputs. Other inputs than graph values become constants, integers in int64."""
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        scope = "" if self.anchor is None else (self.anchor.name or "").rpartition("/")[0]
        name = f"{scope or 'qsample'}/{op_type}.{next(_serial)}"
        outputs = [ir.Value(name=f"{name}.{i}") for i in range(count)]
        node = ir.node(op_type, values, attributes, domain=domain, outputs=outputs, name=name)
        if self.anchor is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.anchor, node)
            node.metadata_props.update({k: v for k, v in self.anchor.metadata_props.items() if k in (MODULE, PLACE)})
        if domain:
            self.graph.opset_imports[domain] = 1
        return outputs

    def constant(self, data: Any, name: str | None = None) -> ir.Value:
        tensor = data if isinstance(data, ir.TensorProtocol) else ir.tensor(np.asarray(data))
        value = ir.val(name or f"qsample/constant.{next(_serial)}", const_value=tensor)
        tensor.name = value.name
        self.graph.register_initializer(value)
        return value


def to_rewrite(model: ir.Model, *op_types: str) -> list[tuple[Builder, ir.Node]]:
    """The nodes of these types, also within `If` and `Loop`, each with a builder that adds nodes before it."""
    return [(Builder(graph, node), node) for graph in model.graphs() for node in graph if node.op_type in op_types]


def replace_node(node: ir.Node, *results: ir.Value) -> None:
    for old, new in zip(node.outputs, results, strict=True):
        replace(old, new)


def replace(old: ir.Value, new: ir.Value) -> None:
    """Use `new` wherever `old` was used. A graph output keeps its name, as does what a back end may make one."""
    new.type, new.shape = new.type or old.type, new.shape or old.shape
    if old.is_graph_output() or old.name == "logits" or (str(old.name).startswith(UNPICKED) and old.producer()):
        name, old.name = old.name, f"replaced.{next(_serial)}"
        new.name = name
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def infer_shapes(model: ir.Model) -> None:
    """Fill in the types and shapes that can be inferred, and pass over any node that ONNX does not know."""
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)


def take_apart(graph: ir.Graph) -> tuple[list[ir.Value], list[ir.Value], list[ir.Value], list[ir.Node]]:
    """Empty a graph, so that another can take its parts. Returns its inputs, outputs, constants and nodes."""
    parts = list(graph.inputs), list(graph.outputs), list(graph.initializers.values()), list(graph)
    graph.inputs.clear()
    graph.outputs.clear()
    graph.initializers.clear()
    graph.remove(parts[-1])
    return parts


def prune(model: ir.Model) -> None:
    common.RemoveUnusedNodesPass()(model)
    common.RemoveUnusedOpsetsPass()(model)
