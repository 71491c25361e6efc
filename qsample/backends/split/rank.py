"""One rank of a split model: a back end that runs the rank's own bundle, in a Ray actor or on a thread."""

from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from qsample.backends import Arrays, Setup, Step, open_backend
from qsample.backends.tensorrt import nccl
from qsample.bundle import Bundle
from qsample.errors import needing_the_full_install
from qsample.signature import STAGE_INPUT, STAGE_OUTPUT, Port

MAX_BINDINGS = 32  # each binding holds a run's hidden states


class Facts(NamedTuple):
    """What the engine's process needs to know about a rank's back end."""

    state: tuple[Port, ...]
    has_decode_graph: bool
    can_score: bool
    may_leak: bool


class Work(NamedTuple):
    """One run, as it is sent to a rank."""

    changes: list[tuple[Any, ...]]  # changes to the state, to be made first: a back end's method and its arguments
    rows: range
    inputs: Arrays
    unread: dict[str, tuple[tuple[int, ...], str]]  # the shape and type of each input whose values do not matter


class Rank:
    def __init__(self) -> None:
        self._bindings: OrderedDict[object, tuple[Step, dict[str, np.ndarray]]] = OrderedDict()

    def invite(self, backend: str, host: str) -> Any:
        """Make the invitation by which a stage's other shards find this one, which is its first."""
        if backend == "tensorrt":
            return nccl.invite()
        with needing_the_full_install("running shards on a CPU"):
            from qsample.backends.onnxruntime import gloo

        invitation, self._meeting_place = gloo.invite(host)
        return invitation

    def open(self, name: str, bundle: Bundle, setup: Setup) -> Facts:
        self._backend = backend = open_backend(name, bundle, setup)
        return Facts(backend.layout.ports, backend.has_decode_graph, backend.can_score, backend.may_leak)

    def step(self, work: Work, hidden: np.ndarray | None) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
        """Do one run. Returns the outputs for the host, and the hidden state for the next stage."""
        for method, *arguments in work.changes:
            getattr(self._backend, method)(*arguments)
        given = {**work.inputs, **({} if hidden is None else {STAGE_INPUT: hidden})}
        forms = {name: (array.shape, array.dtype.str) for name, array in given.items()} | work.unread
        key = (work.rows, *sorted(forms.items()))
        if key not in self._bindings:
            inputs = {name: np.zeros(*form) for name, form in forms.items()}
            self._bindings[key] = self._backend.bind(work.rows, inputs), inputs
            if len(self._bindings) > MAX_BINDINGS:
                self._bindings.popitem(last=False)
        self._bindings.move_to_end(key)
        step, inputs = self._bindings[key]
        for name, array in given.items():
            inputs[name][...] = array
        outputs = {name: array.copy() for name, array in step({}).items()}
        return outputs, outputs.pop(STAGE_OUTPUT, None)
