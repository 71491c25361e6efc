"""Runs of a back end whose graph takes a range of slots, each padded to the same number of tokens."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qsample.backends import Arrays, Step
from qsample.backends.state import Backend
from qsample.bundle import Manifest
from qsample.signature import TARGET_IDS

MAX_BINDINGS = 128
Masks = Mapping[int, Sequence[np.ndarray]]  # token masks by row, then by sampled position
ByToken = Mapping[int, Arrays]  # by row, then by name: an input [tokens, width]. What is left out is zeros


class Feed(NamedTuple):
    """What a run gives its rows."""

    chunks: Sequence[Sequence[int]]  # each row's next tokens, or none to leave it idle
    moving: Arrays
    drafts: Sequence[int] | None  # how many of each row's last tokens are drafts
    masks: Masks | None
    targets: Sequence[Sequence[int]] | None  # the tokens to score: those that follow each row's first inputs
    by_token: ByToken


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


class PaddedRuns:
    def __init__(self, backend: Backend, manifest: Manifest, arrays: Arrays, masks: np.ndarray) -> None:
        """`arrays` are the inputs with a row for each slot, and `masks` is the table of token masks."""
        options, ports = manifest.options, {port.name: port for port in manifest.signature.inputs}
        self._backend, self._arrays, self._masks = backend, arrays, masks
        self._fewest_masks = len(masks) if isinstance(ports["token_masks"].shape[0], int) else 1
        self._static_batch, self._static_width = options.batch_size, options.prefill_length
        self._decode_width = options.decode_length
        self._speculative, self._token_widths = "num_drafts" in ports, manifest.signature.token_widths
        self._bindings: OrderedDict[tuple[range, int, int, int, bool], _Binding] = OrderedDict()

    def unbind(self) -> None:
        """One of the arrays has been replaced."""
        self._bindings.clear()

    def run(self, rows: Sequence[int], feed: Feed) -> Arrays:
        assert isinstance(rows, range)
        if self._static_batch and len(rows) < self._static_batch:
            return self._run_all(rows, self._static_batch, feed)
        chunks, moving, drafts, masks, targets, by_token = feed
        counts = [len(chunk) for chunk in chunks]
        used = [(row, at, mask) for row, own in masks.items() for at, mask in enumerate(own)] if masks else []
        width, positions = max(1, *counts), 1 + max(drafts or [0])
        if self._static_width:
            is_decoding = self._backend.has_decode_graph and width <= self._decode_width and not targets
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
        if self._token_widths:
            moving = {name: np.zeros((len(rows), width, size), np.float32) for name, size in self._token_widths.items()}
            for row, given in by_token.items():
                for name, array in given.items():
                    moving[name][row, : counts[row]] = array
        outputs = binding.step(moving)
        start_position = binding.start_position
        start_position += binding.num_tokens
        if drafts is not None:
            start_position += (outputs["num_accepted"] - binding.num_drafts)[:, 0]
        binding.reset.fill(False)
        return outputs

    def _run_all(self, rows: range, slots: int, feed: Feed) -> Arrays:
        """Run some rows of a static batch, which always runs whole, by leaving the other rows idle."""
        (chunks, moving, drafts, masks, targets, by_token), before, after = feed, rows.start, slots - rows.stop
        whole = Feed(
            [*[()] * before, *chunks, *[()] * after],
            {name: np.pad(array, [(before, after)] + [(0, 0)] * (array.ndim - 1)) for name, array in moving.items()},
            drafts and [*[0] * before, *drafts, *[0] * after],
            {before + row: own for row, own in (masks or {}).items()},
            targets and [*[()] * before, *targets],
            {before + row: own for row, own in by_token.items()},
        )
        outputs = self.run(range(slots), whole)
        return {name: array[rows.start : rows.stop] for name, array in outputs.items()}

    def _binding(self, rows: range, width: int, positions: int, masks: int, scores: bool) -> _Binding:
        """The cached binding for runs of this shape. A binding without masks keeps its neutral `mask_index`."""
        masks = masks and min(1 << (masks - 1).bit_length(), len(self._masks))
        key = (rows, width, positions, masks, scores)
        if key not in self._bindings:
            ids, num_drafts = np.zeros((len(rows), width), np.int32), np.zeros((len(rows), 1), np.int32)
            mask_index = np.full((len(rows), positions), -1, np.int32)
            inputs = {name: array[rows.start : rows.stop] for name, array in self._arrays.items()}
            inputs |= {"input_ids": ids, "mask_index": mask_index}
            inputs["token_masks"] = self._masks[: max(masks, self._fewest_masks)]
            if self._speculative:
                inputs["num_drafts"] = num_drafts
            targets = np.zeros_like(ids)
            if scores:
                inputs[TARGET_IDS] = targets
            views = [inputs[name][:, 0] for name in ("num_tokens", "start_position", "reset")]
            step = self._backend.bind(rows, inputs)
            self._bindings[key] = _Binding(step, ids, mask_index, num_drafts, targets, *views)
            if len(self._bindings) > MAX_BINDINGS:
                self._bindings.popitem(last=False)
        self._bindings.move_to_end(key)
        return self._bindings[key]
