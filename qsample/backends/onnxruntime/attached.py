"""A decoder that was exported elsewhere, with the sampler attached, on ONNX Runtime's CPU provider.

Its cache grows with each step and has one length for a whole batch, so each slot has its own and runs alone. A decoder
without a cache is given its slot's whole sequence at each step, from which the sampler makes its history afresh.
"""

from collections.abc import Callable

import numpy as np

from qsample.backends import Arrays, Setup
from qsample.backends.host import Execute
from qsample.backends.onnxruntime.cpu import OnnxRuntimeBackend
from qsample.bundle import Bundle, Runnable
from qsample.bundle.manifest import STEP
from qsample.errors import QsampleError
from qsample.signature import BATCH, Port, Role, Status

# Optimum's and onnxruntime-genai's inputs, from the positions of a step's tokens.
_KNOWN: dict[str, Callable[[np.ndarray], object]] = {
    "attention_mask": lambda positions: np.ones((1, positions[-1] + 1)),
    "position_ids": lambda positions: positions[None],
    "cache_position": lambda positions: positions,
    "use_cache_branch": lambda positions: [positions[0] > 0],
    "num_logits_to_keep": lambda positions: 1,
}


class AttachedBackend(OnnxRuntimeBackend):
    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        manifest = bundle.manifest
        self._signature = manifest.signature
        self._caches = [port for port in manifest.own_inputs if port.role == Role.CACHE]
        self._others = [port for port in manifest.own_inputs if port.role != Role.CACHE]
        if not (reason := self._obstacle()):
            super().__init__(bundle, setup)
            reason = self._obstacle_in_graph()
        if reason:
            raise QsampleError(f"qsample cannot run {bundle.path}, as {reason}. Run it from your own loop.")
        self._sequences = [np.zeros((1, 0), np.int32)] * setup.slots  # if there is no cache
        self._pasts = [{port.name: _empty(port) for port in self._caches}] * setup.slots  # replaced, never written

    def choose_graphs(self, bundle: Bundle) -> dict[str, Runnable]:
        """The manifest names no runtime for them, since only the other exporter knows what they need."""
        details = bundle.manifest.graph_details.items()
        return {graph.purpose: Runnable(name, bundle.graph(name), graph.signature) for name, graph in details}

    def _obstacle(self) -> str | None:
        if unknown := [port.name for port in self._others if port.name not in _KNOWN]:
            return f"it does not know what to feed the model's input {unknown[0]}"
        for port in self._caches:
            if [type(axis) for axis in port.shape[1:]] != [int, str, int]:
                return f"{port.name} needs a fixed number and size of heads, and a length that can grow"
        return None

    def _obstacle_in_graph(self) -> str | None:
        shapes = {each.name: each.shape for each in self.sessions[STEP].get_inputs()}
        if shapes.keys() - {port.name for port in (*self._signature.graph_inputs, *self._caches, *self._others)}:
            return "the model was attached by a qsample that did not record its inputs"
        if not self._caches and isinstance(shapes["input_ids"][-1], int):
            return "the model has neither past_key_values inputs nor a sequence that can grow"
        return None

    def copy(self, source: int, target: int, length: int) -> None:
        super().copy(source, target, length)
        self._pasts[target], self._sequences[target] = self._pasts[source], self._sequences[source]

    def bind_arrays(self, purpose: str, rows: range, inputs: Arrays, outputs: Arrays) -> Execute:
        if purpose != STEP:
            return super().bind_arrays(purpose, rows, inputs, outputs)

        def execute(moving: Arrays) -> None:
            for row, slot in enumerate(rows):
                if inputs["num_tokens"][row, 0]:
                    for name, array in self._run(slot, self._row(inputs, row), list(outputs)).items():
                        outputs[name][row] = array[0]
                    continue
                outputs["tokens"][row], outputs["status"][row] = -1, Status.IDLE
                if inputs["reset"][row, 0]:
                    self.clear(slot)

        return execute

    def _row(self, inputs: Arrays, row: int) -> dict[str, np.ndarray]:
        """The inputs of one row alone, without its padding."""
        own = {}
        for port in self._signature.inputs:
            array = inputs[port.name][row : row + 1] if port.shape[0] == BATCH else inputs[port.name]
            own[port.name] = np.asarray(array, port.dtype)
        return own | {"input_ids": own["input_ids"][:, : own["num_tokens"][0, 0]]}

    def _run(self, slot: int, feeds: dict[str, np.ndarray], returned: list[str]) -> Arrays:
        if not self._caches:
            feeds |= self._from_the_start(slot, feeds)
        start = int(feeds["start_position"][0, 0])
        positions = np.arange(start, start + feeds["input_ids"].shape[1])
        feeds |= {port.name: np.asarray(_KNOWN[port.name](positions), port.dtype) for port in self._others}
        feeds |= {name: past[:, :, :start] for name, past in self._pasts[slot].items()}
        feeds |= {name: rows[slot : slot + 1] for name, rows in self.state.items()}
        names = returned + [str(port.output) for port in (*self.layout.ports, *self._caches)]
        results = dict(zip(names, self.sessions[STEP].run(names, feeds), strict=True))
        self.set_history(slot, [results[str(port.output)][0] for port in self.layout.history])
        self._pasts[slot] = {port.name: results[str(port.output)] for port in self._caches}
        return {name: results[name] for name in returned}

    def _from_the_start(self, slot: int, feeds: dict[str, np.ndarray]) -> Arrays:
        """The inputs that make a step the first of its request, with all the slot's tokens so far."""
        new, start = feeds["input_ids"], feeds["start_position"]
        ids = self._sequences[slot] = np.hstack([self._sequences[slot][:, : start[0, 0]], new], dtype=new.dtype)
        whole = {"start_position": 0, "num_tokens": ids.shape[1], "reset": True}
        return {"input_ids": ids} | {name: np.full_like(feeds[name], value) for name, value in whole.items()}


def _empty(cache: Port) -> np.ndarray:
    return np.zeros((1, int(cache.shape[1]), 0, int(cache.shape[3])), cache.dtype)
