"""Runs of a paged back end, which takes any slots and one list of tokens. The outputs look like a padded run's."""

import struct
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from qsample.backends import Arrays, Step
from qsample.backends.pages import PoolIsDry
from qsample.backends.state import FLAT_IDS, RUNS, SIZES, Awaited, PagedBackend
from qsample.kernels.host import Run
from qsample.runtime.padded_runs import Feed
from qsample.signature import MAX_CHUNK, MAX_DRAFTS, TARGET_IDS, Status

SCORED_LOGITS = "scored_logits"  # an output [rows, S, V] of a run that scores, if the back end returns logits
_SCORES = ("target_logprobs", "scored_ids", "scored_logprobs")
_OF_AN_IDLE_ROW = {"tokens": -1, "status": Status.IDLE}


class FlatRuns:
    def __init__(
        self, backend: PagedBackend, positions: int, arrays: Arrays, masks: np.ndarray, token_widths: Mapping[str, int]
    ) -> None:
        """`positions` is the most that a row samples. `arrays` and `masks` are as for `PaddedRuns`."""
        self._backend, self._arrays, self._masks = backend, arrays, masks
        self._token_widths = token_widths
        # numpy is slow to read or write a few numbers, above all once a step has pushed its code out of the caches.
        columns: list[Any] = [arrays[name][:, 0] for name in ("start_position", "reset", "prompt_length")]
        self._start, self._reset, self._prompt_length = (memoryview(column) for column in columns)
        slots = len(self._start)
        self._mask_index = np.full((slots, positions), -1, np.int32)
        counts = {RUNS: slots * len(Run._fields), FLAT_IDS: slots * (MAX_CHUNK + MAX_DRAFTS), SIZES: 3}
        self._lists = {name: bytearray(4 * count) for name, count in counts.items()}
        self._step: Step | None = None

    def unbind(self) -> None:
        """One of the arrays has been replaced."""
        self._step = None

    def run(self, rows: Sequence[int], feed: Feed) -> Arrays:
        if not all(feed.chunks):
            return self._run_with_idle_rows(rows, feed)
        chunks, _, drafts, masks, targets, by_token = feed
        runs = self._lay_out(rows, feed)
        last, given = runs[-1], dict[str, np.ndarray]()
        self._fill(RUNS, *chain.from_iterable(runs))
        self._fill(FLAT_IDS, *chain.from_iterable(chunks))
        self._fill(SIZES, len(runs), last.first_row + last.length, last.first_pick + last.picks)
        for name, width in self._token_widths.items():
            given[name] = np.zeros((last.first_row + last.length, width), np.float32)
            for row, own in by_token.items():
                given[name][runs[row].first_row :][: runs[row].length] = own[name]
        if targets:
            padded = ([*own, *[-1] * (run.picks - len(own))] for own, run in zip(targets, runs, strict=True))
            given[TARGET_IDS] = np.fromiter(chain.from_iterable(padded), np.int32)
        used = [(row, at, mask) for row, own in masks.items() for at, mask in enumerate(own)] if masks else []
        for index, (row, at, mask) in enumerate(used):
            self._masks[index], self._mask_index[row, at] = mask, index
        try:
            outputs = self._bound()(given)
        finally:
            if used:
                self._mask_index.fill(-1)

        accepted = outputs["num_accepted"][:, 0].tolist() if drafts else [0] * len(runs)
        for run, kept in zip(runs, accepted, strict=True):
            self._start[run.slot], self._reset[run.slot] = run.start + run.length - run.drafts + kept, False
        positions = 1 + max(drafts or [0])
        if self._backend.runs_ahead:
            return Awaited(lambda: self._by_row(outputs, runs, positions))
        return self._by_row(outputs, runs, positions)

    def _fill(self, name: str, *numbers: int) -> None:
        struct.pack_into(f"{len(numbers)}i", self._lists[name], 0, *numbers)

    def _bound(self) -> Step:
        if self._step is None:
            column = np.zeros((len(self._start), 1), np.int32)  # the sampler asks for these, and reads the runs instead
            inputs = {**self._arrays, "input_ids": column, "num_drafts": column}
            inputs |= {"mask_index": self._mask_index, "token_masks": self._masks}
            inputs |= {name: np.frombuffer(each, np.int32) for name, each in self._lists.items()}
            self._step = self._backend.bind(range(len(column)), inputs)
        return self._step

    def _lay_out(self, rows: Sequence[int], feed: Feed) -> list[Run]:
        """Each row's run, once its slot has the pages for it. A run that samples or scores nothing gets no logits."""
        runs, first_row, first_pick = [], 0, 0
        for row, (slot, chunk) in enumerate(zip(rows, feed.chunks, strict=True)):
            start, count, drafts = self._start[slot], len(chunk), feed.drafts[row] if feed.drafts else 0
            if not self._backend.pool.reserve(slot, start, start + count):
                raise PoolIsDry
            samples = self._backend.returns_logits or start + count >= self._prompt_length[slot]
            picks = count if feed.targets and feed.targets[row] else (1 + drafts) * samples
            runs.append(Run(slot, start, count, drafts, picks, first_row, first_pick))
            first_row, first_pick = first_row + count, first_pick + picks
        return runs

    def _by_row(self, outputs: Arrays, runs: Sequence[Run], positions: int) -> Arrays:
        """Give a row of its own to each run, in those outputs that have one for each token or each pick."""
        arranged = dict(outputs)
        if positions < self._mask_index.shape[1]:
            sampled = ("tokens", "status", "token_logprobs", "top_ids", "top_logprobs")
            arranged |= {name: outputs[name][:, :positions] for name in sampled}
        if "hidden_states" in outputs:
            arranged["hidden_states"] = _padded(outputs["hidden_states"], [(run.first_row, run.length) for run in runs])
        if _SCORES[0] in outputs:
            picked = {name: outputs[name] for name in _SCORES}
            picked |= {SCORED_LOGITS: outputs["logits"]} if "logits" in outputs else {}
            arranged |= {
                name: _padded(flat, [(run.first_pick, run.picks) for run in runs]) for name, flat in picked.items()
            }
        if "logits" in outputs:
            spans = [(run.first_pick + run.picks - run.drafts - 1, run.drafts + 1) for run in runs]
            arranged["logits"] = _padded(outputs["logits"], spans)
        return arranged

    def _run_with_idle_rows(self, rows: Sequence[int], feed: Feed) -> Arrays:
        chunks, _, drafts, masks, targets, by_token = feed
        busy = [row for row, chunk in enumerate(chunks) if chunk]
        outputs: Arrays = {name: np.zeros((0, 1), np.int32) for name in (*_OF_AN_IDLE_ROW, "num_accepted")}
        if busy:
            own = Feed(
                [chunks[row] for row in busy],
                {},
                drafts and [drafts[row] for row in busy],
                masks and {index: masks[row] for index, row in enumerate(busy) if row in masks},
                targets and [targets[row] if row < len(targets) else () for row in busy],
                {index: by_token[row] for index, row in enumerate(busy) if row in by_token},
            )
            outputs = self.run([rows[row] for row in busy], own)
        whole = {}
        for name, array in outputs.items():
            whole[name] = np.full((len(rows), *array.shape[1:]), _OF_AN_IDLE_ROW.get(name, 0), array.dtype)
            whole[name][busy] = array
        return whole


def _padded(flat: np.ndarray, spans: Sequence[tuple[int, int]]) -> np.ndarray:
    """A row for each span of `flat`, which is a start and a length."""
    rows = np.zeros((len(spans), max(length for _, length in spans), *flat.shape[1:]), flat.dtype)
    for row, (start, length) in enumerate(spans):
        rows[row, :length] = flat[start : start + length]
    return rows
