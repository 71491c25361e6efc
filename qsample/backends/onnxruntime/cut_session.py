"""A shard's graph on ONNX Runtime, which has no collectives: a session for each piece between two of them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
from onnxruntime import OrtValue

from qsample.signature import COLLECTIVE


class _Piece(NamedTuple):
    session: Any
    inputs: list[str]
    outputs: list[str]
    collective: tuple[str, str, str] | None  # that follows it: the operation, its input and its output


class Binding:
    """The part of ONNX Runtime's IOBinding that the back end uses."""

    def __init__(self) -> None:
        self.places: dict[str, tuple[Any, ...]] = {}
        self.arrays: dict[str, Any] = {}

    def bind_input(self, name: str, *place: Any) -> None:
        self.places[name] = place

    bind_output = bind_input

    def bind_cpu_input(self, name: str, array: Any) -> None:
        self.arrays[name] = array


class CutSession:
    """The part of ONNX Runtime's InferenceSession that the back end uses."""

    def __init__(
        self, path: Path, exposed: Sequence[str], options: Any, open_piece: Callable[[bytes], Any], peers: Any
    ) -> None:
        """`exposed` names inner tensors to make outputs of. `open_piece` must use `options`."""
        self._peers, self._pieces = peers, []
        model = ir.load(path)
        graph, parts = model.graph, list(_between_collectives(model.graph))
        wanted = {*exposed, *(value.name for value in graph.outputs)}
        reads = [_read_from_outside(nodes) for nodes, _ in parts]
        types = {value.name: value.type for value in graph.inputs}
        self._shared = _shared_weights(reads)
        for name, weight in self._shared.items():
            options.add_initializer(name, weight)
        for index, (nodes, collective) in enumerate(parts):
            later = {value.name for values in reads[index + 1 :] for value in values}
            step = None
            if collective is not None:
                operation = collective.attributes["collective_operation"].as_string()
                step = operation, str(collective.inputs[0].name), str(collective.outputs[0].name)  # type: ignore[union-attr]
                later.add(step[1])
            inputs = [str(value.name) for value in reads[index] if not value.is_initializer()]
            outputs = [str(value.name) for node in nodes for value in node.outputs if value.name in wanted | later]
            weights = [value for value in reads[index] if value.is_initializer()]
            typed = [ir.Value(name=name, type=types[name]) for name in inputs]
            session = open_piece(_serialized(model, nodes, typed, outputs, weights))
            types |= {each.name: _type_of(each.type) for each in session.get_outputs()}  # which a pass may not state
            if step is not None:
                types[step[2]] = types[step[1]]
            self._pieces.append(_Piece(session, inputs, outputs, step))
        self._last_read = {name: index for index, piece in enumerate(self._pieces) for name in piece.inputs}

    def io_binding(self) -> Binding:
        return Binding()

    def run_with_iobinding(self, given: Binding) -> None:
        """Pieces are bound afresh at each run, or every binding would keep all that passes between them."""
        arrays = dict(given.arrays)
        for index, piece in enumerate(self._pieces):
            binding = piece.session.io_binding()
            for name in piece.inputs:
                if name in given.places:
                    binding.bind_input(name, *given.places[name])
                else:
                    binding.bind_cpu_input(name, arrays[name])
            for name in piece.outputs:
                binding.bind_output(name, *given.places.get(name, ()))
            piece.session.run_with_iobinding(binding)
            for name, value in zip(piece.outputs, binding.get_outputs(), strict=True):
                if name not in given.places:
                    arrays[name] = value.numpy()
            if piece.collective is not None:
                operation, source, result = piece.collective
                exchange = self._peers.all_reduce if operation == "all_reduce" else self._peers.all_gather
                arrays[result] = exchange(arrays[source])
            arrays = {name: array for name, array in arrays.items() if self._last_read.get(name, 0) > index}


def _between_collectives(graph: ir.Graph) -> Iterator[tuple[list[ir.Node], ir.Node | None]]:
    nodes: list[ir.Node] = []
    for node in graph:
        if node.op_type == COLLECTIVE:
            yield nodes, node
            nodes = []
        else:
            nodes.append(node)
    yield nodes, None


def _read_from_outside(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """The values that these nodes, and the bodies within them, read but do not make."""
    graph, own = nodes[0].graph if nodes else None, set(nodes)
    bodies = (
        each.as_graph() for node in nodes for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH
    )
    readers = [*nodes, *(node for body in bodies for node in body.all_nodes())]
    values = dict.fromkeys(value for node in readers for value in node.inputs if value is not None)
    return [value for value in values if value.graph is graph and value.producer() not in own]


def _shared_weights(reads: Sequence[list[ir.Value]]) -> dict[str, Any]:
    """The weights that several pieces read, such as a tied head. Each piece would otherwise hold its own."""
    readers = Counter(value for values in reads for value in values)
    return {
        str(value.name): OrtValue.ortvalue_from_numpy_with_onnx_type(tensor.numpy(), int(tensor.dtype))
        for value, count in readers.items()
        if count > 1 and isinstance(tensor := value.const_value, ir.ExternalTensor)
    }


def _serialized(
    whole: ir.Model, nodes: list[ir.Node], inputs: list[ir.Value], outputs: list[str], weights: list[ir.Value]
) -> bytes:
    piece = ir.Graph(inputs, [ir.Value(name=name) for name in outputs], nodes=[], opset_imports=whole.opset_imports)
    piece.name = "piece"
    proto = ir.serde.serialize_model(ir.Model(piece, ir_version=whole.ir_version))
    proto.graph.node.extend(map(ir.serde.serialize_node, nodes))
    proto.graph.initializer.extend(ir.serde.serialize_tensor(value.const_value) for value in weights)  # type: ignore[arg-type]
    return proto.SerializeToString()


def _type_of(name: str) -> ir.TensorType:
    """The type that ONNX Runtime names in the form "tensor(float)"."""
    return ir.TensorType(ir.DataType[name.removeprefix("tensor(").removesuffix(")").upper()])
