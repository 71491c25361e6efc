"""The runner, which puts a bundle's graphs in sequence: the step, its dense graph if needed, and the scoring graph.

A back end only opens one graph and binds it to buffers. It does not know which graph follows which.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qsample.backends import Arrays, Setup, Step
from qsample.backends.state import Backend
from qsample.bundle import Manifest, Runnable
from qsample.bundle.manifest import DECODE, DENSE, ENCODER, SCORE, STEP
from qsample.signature import POSITIONS, SEQUENCE, STEP_STATUS, TARGET_IDS, Port, Signature, Status

SIZING = ("input_ids", "mask_index")  # the inputs that give a run its shape, whether or not its graph reads them


class GraphRun(NamedTuple):
    """What the runner asks a back end to bind."""

    purpose: str  # which of the graphs
    rows: range  # which slots' state
    inputs: Arrays  # the caller's arrays, for the graph's inputs that are not in `buffers`
    buffers: dict[str, Any]  # an earlier graph's inputs and outputs. The back end adds those of this graph
    returned: Sequence[Port]  # the outputs that go to the host
    kept: Sequence[Port] = ()  # the outputs that only a later graph reads


class GraphBackend(Backend):
    """The base of every back end that runs a bundle's own graphs."""

    def __init__(self, manifest: Manifest, graphs: Mapping[str, Runnable], setup: Setup) -> None:
        """`graphs` are by purpose."""
        self.graphs, self.options, self._setup, self._vocab_size = graphs, manifest.options, setup, manifest.vocab_size
        self.target = manifest.graph_details[graphs[STEP].name].target
        self.has_decode_graph, self.can_score = DECODE in graphs, SCORE in graphs
        self.outputs = returned_ports(graphs[STEP].signature, manifest.vocab_size, setup)
        self.sessions: dict[str, Any] = {}  # by purpose: what `open` gave
        self.exposed = read_by_scorer(graphs)

    @abstractmethod
    def open(self, purpose: str, setup: Setup, extra_outputs: list[str]) -> Any:
        """Load one of the graphs, with the inner tensors named in `extra_outputs` as outputs too."""

    @abstractmethod
    def bind_graph(self, run: GraphRun) -> Step:
        """Prepare to run one graph. The result is as for `bind`."""

    def open_graphs(self, *purposes: str) -> None:
        """Open graphs: by default all but the scoring graph, which takes memory and which few callers use."""
        for purpose in purposes or [each for each in self.graphs if each != SCORE]:
            signature, setup = self.graphs[purpose].signature, self._setup
            extra_outputs = [port.name for port in self.exposed] if purpose == STEP else []
            has_logits = any(port.name == "logits" for port in (*signature.inputs, *signature.handover))
            if purpose in (SCORE, ENCODER):
                setup = setup._replace(shares_cores=True)
            elif setup.logits and not has_logits:
                extra_outputs.append("logits")
            self.sessions[purpose] = self.open(purpose, setup, extra_outputs)

    def bind(self, rows: range, inputs: Arrays) -> Step:
        is_decoding = self.has_decode_graph and inputs["input_ids"].shape[1] != self.options.prefill_length
        purpose, buffers = DECODE if is_decoding else STEP, dict[str, Any]()
        signature = self.graphs[purpose].signature
        returned = returned_ports(signature, self._vocab_size, self._setup)
        kept = [*([] if self._setup.logits else signature.handover), *([] if is_decoding else self.exposed)]
        step = self.bind_graph(GraphRun(purpose, rows, inputs, buffers, returned, kept))

        def following(purpose: str) -> Step:
            if purpose not in self.sessions:
                self.open_graphs(purpose)
            given = buffers | {STEP_STATUS: buffers["status"]}
            return self.bind_graph(GraphRun(purpose, rows, inputs, given, self.graphs[purpose].signature.outputs))

        dense = following(DENSE) if DENSE in self.graphs else None
        score = following(SCORE) if TARGET_IDS in inputs else None

        def run(moving: Arrays) -> Arrays:
            outputs = step(moving)
            if dense is not None and len(pending := pending_rows(outputs)):
                for name, array in dense({"logits": moving["logits"]} if "logits" in moving else {}).items():
                    outputs[name][pending] = array[pending]
            return outputs if score is None else {**outputs, **score({})}

        return run if dense or score else step


def read_by_scorer(graphs: Mapping[str, Runnable]) -> list[Port]:
    """The tensors that the scoring graph takes from inside the step."""
    known = {TARGET_IDS, *(port.name for port in graphs[STEP].signature.outputs)}
    return [port for port in graphs[SCORE].signature.inputs if port.name not in known] if SCORE in graphs else []


def pending_rows(outputs: Arrays) -> np.ndarray:
    """The rows that a step with no control flow has left to its dense graph."""
    return np.flatnonzero((outputs["status"] == Status.PENDING).any(axis=1))


def returned_ports(signature: Signature, vocab_size: int, setup: Setup) -> tuple[Port, ...]:
    """The outputs that a step returns to the host."""
    logits = Port("logits", "float32", (*signature.outputs[0].shape, vocab_size))
    return (*signature.outputs, logits) if setup.logits else signature.outputs


def shape_in_run(port: Port, inputs: Arrays) -> tuple[int, ...]:
    """The shape that `port` has in a run with these `inputs`."""
    rows, width = inputs["input_ids"].shape
    sizes: dict[int | str, int] = {SEQUENCE: width, POSITIONS: inputs["mask_index"].shape[1]}
    return (rows, *(sizes.get(size) or int(size) for size in port.shape[1:]))


def empty_arrays(ports: Sequence[Port], inputs: Arrays) -> dict[str, np.ndarray]:
    """Zeros for each of `ports`, in the shapes of a run with these `inputs`."""
    return {port.name: np.zeros(shape_in_run(port, inputs), port.dtype) for port in ports}
