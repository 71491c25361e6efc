"""A back end, and its inputs as host arrays with a row for each slot."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qsample.backends import Arrays, Setup, open_backend
from qsample.backends.adapters import ADAPTER
from qsample.backends.state import PagedBackend
from qsample.bundle import Bundle
from qsample.errors import ParameterError
from qsample.params import port_values
from qsample.runtime.flat_runs import FlatRuns
from qsample.runtime.padded_runs import ByToken, Feed, Masks, PaddedRuns
from qsample.runtime.request import Request
from qsample.signature import BY_TOKEN, Port, Role, Status

FAILURES: dict[int, str] = {
    Status.INVALID_LOGITS: "the logits hold NaN or +inf",
    Status.ALL_MASKED: "every token is forbidden",
}
_PER_RUN = ("input_ids", "logits", *BY_TOKEN, "token_masks", "mask_index", "num_drafts")
_NOTHING: Arrays = {}


class Batch:
    def __init__(self, backend: str, bundle: Bundle, setup: Setup) -> None:
        manifest, options = bundle.manifest, bundle.manifest.options
        if setup.slots > (options.batch_size or setup.slots):
            message = f"slots must be at most this bundle's static batch size, {options.batch_size}"
            raise ParameterError(message, field="slots")
        self.slots, self.vocab_size = options.batch_size or setup.slots, manifest.vocab_size
        self.backend = open_backend(backend, bundle, setup._replace(slots=self.slots))
        processing = self.backend.processing or manifest.processing
        self._remembered = processing.remembered
        ports = {port.name: port for port in processing.added_to(manifest.signature, self.vocab_size).inputs}
        self.ports = {name: port for name, port in ports.items() if name not in _PER_RUN}
        self.arrays = {name: self._neutral(port, 1) for name, port in self.ports.items()}
        # The masks take memory only where they are written, and a run binds only the part that it uses.
        masks = np.zeros((self.slots * options.decode_length, self.vocab_size), bool)
        self.max_context = int(setup.cache.fitted(manifest, isinstance(self.backend, PagedBackend)).max_context or 0)
        self._runs: FlatRuns | PaddedRuns
        self.adapters = {name: index for index, name in enumerate(setup.adapters)}
        if self.adapters:
            assert isinstance(self.backend, PagedBackend)
            self.arrays[ADAPTER] = np.full((self.slots, 1), -1, np.int32)
        if isinstance(self.backend, PagedBackend):
            self._runs = FlatRuns(
                self.backend, options.decode_length, self.arrays, masks, manifest.signature.token_widths
            )
        else:
            setup.cache.check_unpaged({port.dtype for port in self.backend.layout.ports if port.role == Role.CACHE})
            self._runs = PaddedRuns(self.backend, manifest, self.arrays, masks)

    def admit(self, slot: int, request: Request) -> None:
        params, biases = request.params, request.params.logit_bias or {}
        values: dict[str, Any] = {
            **port_values(params, self.vocab_size),
            "prompt_length": request.prompt_length,
            "seed": list((request.seed % 2**64).to_bytes(8, "little")),
            "reset": True,
        }
        if request.window is not None:
            values |= request.window.inputs
            self.backend.encode(slot, request.window.features)
        if request.constraints is not None and request.constraints.applies_min_tokens:
            values["min_tokens"] = 0
        for name, port in self.ports.items():
            self.arrays[name][slot] = values.get(name, port.neutral)
        if self.adapters or params.adapter is not None:
            self.arrays[ADAPTER][slot] = -1 if params.adapter is None else self.adapters[params.adapter]
        if request.breakers is not None and "dry_breakers" in self.ports:
            self.arrays["dry_breakers"][slot, request.breakers.ids[request.breakers.ids < self.vocab_size]] = True
        if "stop_token_ids" in self.ports:
            self._write_lists(slot, stop_token_ids=sorted(request.stop_ids) if params.min_tokens else [])
        if "logit_bias_ids" in self.ports:
            self._write_lists(slot, logit_bias_ids=list(biases), logit_bias_values=list(biases.values()))

    def note_breakers(self, slot: int, request: Request) -> None:
        """Tell DRY of the latest sequence breaker of several tokens, before the slot samples after `request.tokens`."""
        if breakers := request.long_breakers:
            end = breakers.latest_end(request.tokens, request.searched)
            request.dry_start, request.searched = max(end, request.dry_start), len(request.tokens)
            self.arrays["dry_start"][slot] = request.dry_start

    def move(self, source: int, target: int) -> None:
        for array in self.arrays.values():
            array[target] = array[source]
        self.backend.copy(source, target, int(self.arrays["start_position"][source, 0]))

    def rewind(self, slot: int, tokens: list[int]) -> None:
        """Set a slot's position and history as if it had been fed only `tokens`, which its cache must hold."""
        ids = np.minimum(np.array(tokens, int), self.vocab_size - 1)  # a draft model's head may be the narrower
        seen, counts = np.zeros(self.vocab_size, bool), np.zeros(self.vocab_size, np.int32)
        seen[ids] = True
        np.add.at(counts, ids[self.arrays["prompt_length"][slot, 0] :], 1)
        history = [seen, counts > 0, counts]
        if length := self._remembered:
            history.append(np.roll(ids[-length:], max(len(ids), length) % length).astype(np.int32))
        self.backend.set_history(slot, history)
        self.arrays["start_position"][slot], self.arrays["reset"][slot] = len(tokens), False

    def restart(self, slot: int) -> None:
        """Empty a slot's cache. It keeps its request's parameters, and must be fed all its tokens again."""
        self.backend.clear(slot)
        self.arrays["start_position"][slot], self.arrays["reset"][slot] = 0, True

    def run(
        self,
        rows: Sequence[int],
        chunks: Sequence[Sequence[int]],
        moving: Arrays = _NOTHING,
        *,
        drafts: Sequence[int] | None = None,
        masks: Masks | None = None,
        targets: Sequence[Sequence[int]] | None = None,
        by_token: ByToken | None = None,
    ) -> Arrays:
        """Feed each row its next tokens, or none to leave it idle. The last `drafts[row]` of them are drafts.

        `targets` holds the tokens to score: for each row, the token that follows each of its first inputs.
        Unless the back end is paged, `rows` must be a range.
        """
        return self._runs.run(rows, Feed(chunks, moving, drafts, masks, targets, by_token or {}))

    def _write_lists(self, slot: int, **lists: Sequence[float]) -> None:
        """Write a slot's lists, ids first, into arrays that share a width, resized to the least power of two."""
        ids, first = next((self.arrays[name], values) for name, values in lists.items())
        needed = max(len(first), 1 if ids.shape[1] == 1 else int((ids >= 0).sum(1).max()), 1)
        width = 1 << (needed - 1).bit_length()
        for name, values in lists.items():
            if width != ids.shape[1] and isinstance(self.ports[name].shape[1], str):
                old, self.arrays[name] = self.arrays[name], self._neutral(self.ports[name], width)
                self.arrays[name][:, : old.shape[1]] = old[:, :width]
                self._runs.unbind()
            self.arrays[name][slot, : len(values)] = values

    def _neutral(self, port: Port, width: int) -> np.ndarray:
        size = port.shape[1]
        return np.full((self.slots, size if isinstance(size, int) else width), port.neutral, port.dtype)
