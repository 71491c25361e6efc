"""The graph of the user's processors, through `torch.onnx.export`, and its place in a sampler's graph."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from qsample.errors import QsampleError
from qsample.exporter.editing import PLACE, inputs, prune, replace, take_apart
from qsample.exporter.processors.simplifying import simplify
from qsample.exporter.recorder.symbol import Symbol
from qsample.exporter.users_code import exporting, innermost, places_in
from qsample.kernels import DOMAIN
from qsample.nn.processor import Chain, GraphOfChain
from qsample.processing import PROCESSED, RECENT, Processing

if TYPE_CHECKING:
    from qsample.exporter.processors.checking import Findings

MARKER = "Process"  # the node that stands for them in a sampler's graph, until its target's passes have run
ROWS = "rows"
MOST_BYTES = 1 << 28  # of their tensors, which every graph holds


class Traced(GraphOfChain):
    """It runs the user's modules on tensors, and leaves a marker for their graph when it is recorded."""

    def __init__(self, chain: Chain, processing: Processing, model: ir.Model, findings: "Findings") -> None:
        super().__init__(processing)
        self.chain, self.model, self.findings = chain, model, findings

    def forward(self, logits: Any, recent: Any, **settings: Any) -> Any:
        if not isinstance(logits, Symbol):
            return self.chain(logits, recent, **settings)
        marker = logits.recorder.op(MARKER, logits, recent, *(settings[name] for name in self.settings))
        node = marker.producer()
        assert node is not None
        node.domain, logits.recorder.opsets[DOMAIN] = DOMAIN, 1
        return Symbol(logits.recorder, marker, logits.examples)


def trace_chain(chain: Chain, vocab: int, opset: int) -> ir.Model:
    """Its inputs are `logits`, `recent` as int32, and the settings. Each node is named for its line of code."""
    title = " and ".join(chain.names)
    if sum(each.nbytes for each in (*chain.parameters(), *chain.buffers())) > MOST_BYTES:
        raise QsampleError(f"the tensors of {title} may take at most {MOST_BYTES >> 20} MiB", field="processors")

    class Flat(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.chain = chain

        def forward(self, tensors: list[Tensor]) -> Tensor:
            return self.chain(*tensors[:2], **dict(zip(chain.settings, tensors[2:], strict=True)))

    examples = [torch.zeros(3, vocab), torch.zeros(3, max(chain.window, 1), dtype=torch.int32)]
    examples += [torch.full((3, 1), neutral) for neutral in chain.settings.values()]
    shapes = ([{0: torch.export.Dim(ROWS)}] * len(examples),)
    with exporting(f"cannot export {title}", "processors"), torch.no_grad():
        program = torch.export.export(Flat().eval(), (examples,), dynamic_shapes=shapes, strict=False)
        written = torch.onnx.export(program, dynamic_shapes=shapes, opset_version=opset, optimize=False, verbose=False)
    assert written is not None
    model = written.model
    for node in model.graph.all_nodes():
        place = innermost(places_in(node.metadata_props.get("pkg.torch.onnx.stack_trace", "")))
        node.metadata_props[PLACE] = f"{Path(place.file).name}, line {place.line}" if place else title
    simplify(model)
    name_by_place(model)  # first, since a setting may have a name that torch gave to something else
    for value, name in zip(model.graph.inputs, ["logits", RECENT, *chain.settings], strict=True):
        value.name = name
        if name in chain.settings and not value.uses():
            raise QsampleError(f"{title} never reads its setting {name}", field="processors")
    model.graph.outputs[0].name = PROCESSED
    return model


def place_of(node: ir.Node) -> str:
    return node.metadata_props.get(PLACE, "a processor")


def name_by_place(model: ir.Model) -> None:
    """Name each node, so that a vendor's error shows the user's line, and so that no name is one of a model's."""
    graph, place = model.graph, "processor"
    for number, node in enumerate(graph.all_nodes()):
        place = node.metadata_props.setdefault(PLACE, place)  # folding's own nodes are at or near the one before
        node.name = f"processor/{place.replace(', line ', ':')}/{node.op_type}_{number}"
        for index, value in enumerate(node.outputs):
            if value not in graph.outputs:
                value.name = f"processor/{number}.{index}"
    constants = [each for part in model.graphs() for each in part.initializers.values()]
    for prefix in ("unnamed ", "processor/constant_"):  # in two rounds, since no two may ever share a name
        for number, value in enumerate(constants):
            value.name = f"{prefix}{number}"


def put_in_place(sampler: ir.Model, processors: ir.Model) -> None:
    """Replace the marker in a sampler's graph by the graph of `processors`, which is used up."""
    graph = sampler.graph
    for marker in [node for node in graph if node.op_type == MARKER]:
        given, (result,), constants, nodes = take_apart(processors.graph)
        for value, actual in zip(given, inputs(marker), strict=True):
            value.replace_all_uses_with(actual)
        for value in constants:
            graph.register_initializer(value)
        graph.insert_before(marker, nodes)
        for node in nodes:
            node.metadata_props.clear()
            for value in node.outputs:
                value.shape = None  # the names of its axes mean nothing here
        result.name = "processor/result"
        replace(marker.outputs[0], result)
    prune(sampler)
