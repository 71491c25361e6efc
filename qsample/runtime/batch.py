"""The graph's inputs as host arrays with a row for each slot, and the bindings that point at them."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from qsample.backends import Arrays, Setup, Step, open_backend
from qsample.bundle import Bundle
from qsample.errors import ParameterError
from qsample.runtime.request import Request
from qsample.signature import Port

MAX_BINDINGS = 128
_FLOATS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_PER_RUN = ("input_ids", "logits", "token_masks")
_NOTHING: Arrays = {}


class Batch:
    def __init__(self, backend: str, bundle: Bundle, setup: Setup) -> None:
        manifest = bundle.manifest
        if setup.slots > (manifest.options.batch_size or setup.slots):
            raise ParameterError(
                f"slots must be at most this bundle's static batch size, {manifest.options.batch_size}"
            )
        self.slots, self.vocab_size = manifest.options.batch_size or setup.slots, manifest.vocab_size
        self.backend = open_backend(backend, bundle, setup._replace(slots=self.slots))
        self.ports = {port.name: port for port in manifest.signature.inputs if port.name not in _PER_RUN}
        self.arrays = {name: self._neutral(port, 1) for name, port in self.ports.items()}
        masks = next(port.shape[0] for port in manifest.signature.inputs if port.name == "token_masks")
        self.masks = np.ones((masks if isinstance(masks, int) else 1, manifest.vocab_size), bool)
        self._static_batch, self._static_width = manifest.options.batch_size, manifest.options.prefill_length
        self._bindings: OrderedDict[tuple[range, int], tuple[Step, np.ndarray]] = OrderedDict()

    def admit(self, slot: int, request: Request) -> None:
        params, biases = request.params, request.params.logit_bias or {}
        # Clamped, since OpenVINO's integers are inexact above 2^24; any k from the vocabulary's size on is off.
        top_k = min(params.top_k or 0, self.vocab_size)
        values = {name: getattr(params, name) for name in _FLOATS} | {
            "top_k": top_k,
            "min_tokens": params.min_tokens,
            "logprobs": params.logprobs is not None,
            "prompt_length": request.prompt_length,
            "seed": list((request.seed % 2**64).to_bytes(8, "little")),
            "reset": True,
        }
        for name, port in self.ports.items():
            self.arrays[name][slot] = port.neutral if values.get(name) is None else values[name]
        self._write_lists(slot, stop_token_ids=sorted(request.stop_ids) if params.min_tokens else [])
        self._write_lists(slot, logit_bias_ids=list(biases), logit_bias_values=list(biases.values()))

    def move(self, source: int, target: int) -> None:
        for array in self.arrays.values():
            array[target] = array[source]
        self.backend.copy(source, target, int(self.arrays["start_position"][source, 0]))

    def resume(self, slot: int, source: int, prefix: list[int]) -> None:
        """Start the request in `slot` after `prefix`, the part of its prompt that the cache of `source` holds."""
        if source != slot:
            self.backend.copy(source, slot, len(prefix))
        seen = np.zeros(self.vocab_size, bool)
        seen[prefix] = True
        self.backend.set_history(slot, seen)
        self.arrays["start_position"][slot], self.arrays["reset"][slot] = len(prefix), False

    def run(self, rows: range, chunks: Sequence[Sequence[int]], moving: Arrays = _NOTHING) -> Arrays:
        """Feed each row its next tokens, or none to leave it idle."""
        if self._static_batch and len(rows) < self.slots:
            return self._run_all(rows, chunks, moving)
        counts = [len(chunk) for chunk in chunks]
        step, ids = self._binding(rows, self._static_width or max(1, *counts))
        for row, chunk in enumerate(chunks):
            ids[row, : len(chunk)] = chunk
        span = slice(rows.start, rows.stop)
        self.arrays["num_tokens"][span, 0] = counts
        outputs = step(moving)
        self.arrays["start_position"][span] += self.arrays["num_tokens"][span]
        self.arrays["reset"][span] = False
        return outputs

    def _run_all(self, rows: range, chunks: Sequence[Sequence[int]], moving: Arrays) -> Arrays:
        """A static batch always runs whole, with the other rows idle."""
        before, after = rows.start, self.slots - rows.stop
        padded = {
            name: np.pad(array, [(before, after)] + [(0, 0)] * (array.ndim - 1)) for name, array in moving.items()
        }
        outputs = self.run(range(self.slots), [*[()] * before, *chunks, *[()] * after], padded)
        return {name: array[rows.start : rows.stop] for name, array in outputs.items()}

    def _binding(self, rows: range, width: int) -> tuple[Step, np.ndarray]:
        key = (rows, width)
        if key not in self._bindings:
            ids = np.zeros((len(rows), width), np.int32)
            inputs = {name: array[rows.start : rows.stop] for name, array in self.arrays.items()}
            self._bindings[key] = self.backend.bind(rows, inputs | {"input_ids": ids, "token_masks": self.masks}), ids
            if len(self._bindings) > MAX_BINDINGS:
                self._bindings.popitem(last=False)
        self._bindings.move_to_end(key)
        return self._bindings[key]

    def _write_lists(self, slot: int, **lists: Sequence[float]) -> None:
        """Fill one row of arrays that share a dynamic width, the ids first. The width is the least power of two."""
        ids, first = next((self.arrays[name], values) for name, values in lists.items())
        needed = max(len(first), 1 if ids.shape[1] == 1 else int((ids >= 0).sum(1).max()), 1)
        width = 1 << (needed - 1).bit_length()
        for name, values in lists.items():
            if width != ids.shape[1] and isinstance(self.ports[name].shape[1], str):
                old, self.arrays[name] = self.arrays[name], self._neutral(self.ports[name], width)
                self.arrays[name][:, : old.shape[1]] = old[:, :width]
                self._bindings.clear()
            self.arrays[name][slot, : len(values)] = values

    def _neutral(self, port: Port, width: int) -> np.ndarray:
        size = port.shape[1]
        return np.full((self.slots, size if isinstance(size, int) else width), port.neutral, port.dtype)
