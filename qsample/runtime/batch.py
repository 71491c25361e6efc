"""The graph's inputs as host arrays with a row for each slot, and the bindings that point at them."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qsample.backends import Arrays, Setup, Step, open_backend
from qsample.bundle import Bundle
from qsample.errors import ParameterError
from qsample.params import port_values
from qsample.runtime.request import Request
from qsample.signature import TARGET_IDS, Port, Status

MAX_BINDINGS = 128
FAILURES: dict[int, str] = {
    Status.INVALID_LOGITS: "the logits hold NaN or +inf",
    Status.ALL_MASKED: "every token is forbidden",
}
_PER_RUN = ("input_ids", "logits", "previous_hidden", "token_masks", "mask_index", "num_drafts")
_NOTHING: Arrays = {}
Masks = Mapping[int, Sequence[np.ndarray]]  # token masks by row, then by sampled position


class _Binding(NamedTuple):
    step: Step
    ids: np.ndarray  # [rows, S]
    mask_index: np.ndarray  # [rows, T]
    num_drafts: np.ndarray  # [rows, 1]
    targets: np.ndarray  # [rows, S]
    # Views [rows] of the batch's arrays. They are made once, since a step of the sampler alone takes microseconds.
    num_tokens: np.ndarray
    start_position: np.ndarray
    reset: np.ndarray


class Batch:
    def __init__(self, backend: str, bundle: Bundle, setup: Setup) -> None:
        manifest, options = bundle.manifest, bundle.manifest.options
        if setup.slots > (options.batch_size or setup.slots):
            message = f"slots must be at most this bundle's static batch size, {options.batch_size}"
            raise ParameterError(message, field="slots")
        self.slots, self.vocab_size = options.batch_size or setup.slots, manifest.vocab_size
        self.backend = open_backend(backend, bundle, setup._replace(slots=self.slots))
        ports = {port.name: port for port in manifest.signature.inputs}
        self.ports = {name: port for name, port in ports.items() if name not in _PER_RUN}
        self.arrays = {name: self._neutral(port, 1) for name, port in self.ports.items()}
        # The masks take memory only where they are written, and a run binds only the part that it uses.
        self._masks = np.zeros((self.slots * (options.speculative_tokens + 1), self.vocab_size), bool)
        self._fewest_masks = len(self._masks) if isinstance(ports["token_masks"].shape[0], int) else 1
        self._static_batch, self._static_width = options.batch_size, options.prefill_length
        self._decode_width = options.decode_length
        self._speculative = "num_drafts" in ports
        self._bindings: OrderedDict[tuple[range, int, int, int, bool], _Binding] = OrderedDict()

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
        if "stop_token_ids" in self.ports:
            self._write_lists(slot, stop_token_ids=sorted(request.stop_ids) if params.min_tokens else [])
        if "logit_bias_ids" in self.ports:
            self._write_lists(slot, logit_bias_ids=list(biases), logit_bias_values=list(biases.values()))

    def move(self, source: int, target: int) -> None:
        for array in self.arrays.values():
            array[target] = array[source]
        self.backend.copy(source, target, int(self.arrays["start_position"][source, 0]))

    def rewind(self, slot: int, tokens: list[int]) -> None:
        """Set a slot's position and penalty state as if it had been fed only `tokens`, which its cache must hold."""
        ids = np.minimum(np.array(tokens, int), self.vocab_size - 1)  # a draft model's head may be the narrower
        seen, counts = np.zeros(self.vocab_size, bool), np.zeros(self.vocab_size, np.int32)
        seen[ids] = True
        np.add.at(counts, ids[self.arrays["prompt_length"][slot, 0] :], 1)
        self.backend.set_history(slot, (seen, counts > 0, counts))
        self.arrays["start_position"][slot], self.arrays["reset"][slot] = len(tokens), False

    def run(
        self,
        rows: range,
        chunks: Sequence[Sequence[int]],
        moving: Arrays = _NOTHING,
        *,
        drafts: Sequence[int] | None = None,
        masks: Masks | None = None,
        targets: Sequence[Sequence[int]] | None = None,
    ) -> Arrays:
        """Feed each row its next tokens, or none to leave it idle. The last `drafts[row]` of them are drafts.

        `targets` holds the tokens to score: for each row, the token that follows each of its first inputs.
        """
        if self._static_batch and len(rows) < self.slots:
            return self._run_all(rows, chunks, moving, drafts, masks, targets)
        counts = [len(chunk) for chunk in chunks]
        used = [(row, at, mask) for row, own in masks.items() for at, mask in enumerate(own)] if masks else []
        width, positions = max(1, *counts), 1 + max(drafts or [0])
        if self._static_width:
            is_decoding = self.backend.has_decode_graph and width <= self._decode_width and not targets
            width, positions = self._decode_width if is_decoding else self._static_width, self._decode_width
        binding = self._binding(rows, width, positions, len(used), bool(targets))
        for row, own in enumerate(targets or ()):
            binding.targets[row, : len(own)] = own
        for row, chunk in enumerate(chunks):
            binding.ids[row, : len(chunk)] = chunk
            if len(chunk) < width:  # padding reaches the cache, and an earlier request's id might make it NaN
                binding.ids[row, len(chunk) :] = chunk[-1] if chunk else 0
        if used:
            binding.mask_index.fill(-1)
        for index, (row, at, mask) in enumerate(used):
            self._masks[index], binding.mask_index[row, at] = mask, index
        if self._speculative:
            binding.num_drafts[:, 0] = drafts or 0
        binding.num_tokens[:] = counts
        if "previous_hidden" in moving and (spare := width - moving["previous_hidden"].shape[1]):
            moving = {"previous_hidden": np.pad(moving["previous_hidden"], [(0, 0), (0, spare), (0, 0)])}
        outputs = binding.step(moving)
        start_position = binding.start_position
        start_position += binding.num_tokens
        if drafts is not None:
            start_position += (outputs["num_accepted"] - binding.num_drafts)[:, 0]
        binding.reset.fill(False)
        return outputs

    def _run_all(
        self,
        rows: range,
        chunks: Sequence[Sequence[int]],
        moving: Arrays,
        drafts: Sequence[int] | None,
        masks: Masks | None,
        targets: Sequence[Sequence[int]] | None,
    ) -> Arrays:
        """Run some rows of a static batch, which always runs whole, by leaving the other rows idle."""
        before, after = rows.start, self.slots - rows.stop
        outputs = self.run(
            range(self.slots),
            [*[()] * before, *chunks, *[()] * after],
            {name: np.pad(array, [(before, after)] + [(0, 0)] * (array.ndim - 1)) for name, array in moving.items()},
            drafts=drafts and [*[0] * before, *drafts, *[0] * after],
            masks={before + row: own for row, own in (masks or {}).items()},
            targets=targets and [*[()] * before, *targets],
        )
        return {name: array[rows.start : rows.stop] for name, array in outputs.items()}

    def _binding(self, rows: range, width: int, positions: int, masks: int, scores: bool) -> _Binding:
        """The cached binding for runs of this shape. A binding without masks keeps its neutral `mask_index`."""
        masks = masks and min(1 << (masks - 1).bit_length(), len(self._masks))
        key = (rows, width, positions, masks, scores)
        if key not in self._bindings:
            ids, num_drafts = np.zeros((len(rows), width), np.int32), np.zeros((len(rows), 1), np.int32)
            mask_index = np.full((len(rows), positions), -1, np.int32)
            inputs = {name: array[rows.start : rows.stop] for name, array in self.arrays.items()}
            inputs |= {"input_ids": ids, "mask_index": mask_index}
            inputs["token_masks"] = self._masks[: max(masks, self._fewest_masks)]
            if self._speculative:
                inputs["num_drafts"] = num_drafts
            targets = np.zeros_like(ids)
            if scores:
                inputs[TARGET_IDS] = targets
            views = [inputs[name][:, 0] for name in ("num_tokens", "start_position", "reset")]
            step = self.backend.bind(rows, inputs)
            self._bindings[key] = _Binding(step, ids, mask_index, num_drafts, targets, *views)
            if len(self._bindings) > MAX_BINDINGS:
                self._bindings.popitem(last=False)
        self._bindings.move_to_end(key)
        return self._bindings[key]

    def _write_lists(self, slot: int, **lists: Sequence[float]) -> None:
        """Write a slot's lists, ids first, into arrays that share a width, resized to the least power of two."""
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
