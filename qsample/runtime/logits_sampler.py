"""The sampler alone, for people who run their own model."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from qsample.backends import Arrays, Setup, as_opened, check_settings, forks
from qsample.backends.caching import Caching
from qsample.bundle import Bundle
from qsample.errors import ParameterError
from qsample.params import PARAMETERS, SamplingParams, check_int
from qsample.runtime.batch import FAILURES
from qsample.runtime.breakers import Breakers, words_of
from qsample.runtime.request import Request, check_ids, make_requests
from qsample.runtime.self_test import open_batch

NO_PROMPT = -1  # stands for an empty prompt: the graph records no negative id


class LogitsSampler:
    """Samples a token for each slot from logits that you supply, and keeps each slot's penalty state.

    Ending a request is the caller's job: `stop_token_ids` matter only to `min_tokens`. After a step, `outputs` holds
    the graph's other outputs, and `errors` says why each failed slot failed.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        *,
        slots: int = 1,
        backend: str = "auto",
        threads: int | None = None,
        device: str | None = None,
    ) -> None:
        check_settings(backend, slots, threads, device)
        opened = Bundle(bundle).of_kind("sampler")
        self.slots, self.vocab_size = slots, opened.manifest.vocab_size
        self.outputs: Arrays = {}
        self.errors: dict[int, str] = {}
        self._manifest = as_opened(opened, Caching(), backend, slots).manifest
        self._batch = open_batch(backend, opened, Setup(slots, threads, device=device))
        self._unrecorded: list[list[int]] = [[] for _ in range(slots)]  # each slot's newest token; [] if it is idle
        self._watched: dict[int, Request] = {}  # the slots whose sequence breakers need their tokens kept

    def admit(self, slot: int, params: SamplingParams | None = None, prompt_ids: Sequence[int] = ()) -> int:
        """Start a request in `slot`, replacing whatever it held. Returns the request's seed."""
        forks.check_usable(self._batch.backend)
        check_int("slot", slot, 0, self.slots - 1)
        prompt = check_ids("prompt_ids", prompt_ids, self.vocab_size) or [NO_PROMPT]
        request, *_ = make_requests(prompt, params or SamplingParams(), self._manifest)
        for name, parameter in PARAMETERS.items():
            if parameter.needs_llm and not parameter.is_neutral(getattr(request.params, name)):
                raise ParameterError(
                    f"{name} needs LLM: a LogitsSampler has one slot a request, and keeps no text", field=name
                )
        if words := words_of(request.params, has_tokenizer=False):
            request.breakers = Breakers(words, None, self.vocab_size)
        self.release(slot)
        if request.long_breakers:
            self._watched[slot] = request
        self._batch.admit(slot, request)
        # All but the last token go in now, so that a step has one token for each slot. Nothing is sampled yet.
        earlier, size = prompt[:-1], self._manifest.max_chunk
        unread = {"logits": np.zeros((1, 1, self.vocab_size), np.float32)}
        for start in range(0, max(1, len(earlier)), size):
            self._batch.run(range(slot, slot + 1), [earlier[start : start + size]], unread)
        self._unrecorded[slot] = prompt[-1:]
        return request.seed

    def release(self, slot: int) -> None:
        """Make `slot` idle."""
        self._unrecorded[check_int("slot", slot, 0, self.slots - 1)] = []
        self.errors.pop(slot, None)
        self._watched.pop(slot, None)

    def step(self, logits: Any) -> np.ndarray:
        """Sample a token for each slot from float32 logits [slots, V]. An idle or failed slot gets -1."""
        forks.check_usable(self._batch.backend)
        try:
            logits = np.ascontiguousarray(logits, np.float32)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ParameterError(f"logits must be an array of numbers: {error}", field="logits") from error
        if logits.shape != (self.slots, self.vocab_size):
            raise ParameterError(
                f"logits must have shape {(self.slots, self.vocab_size)}, got {logits.shape}", field="logits"
            )
        for slot, request in self._watched.items():
            self._batch.note_breakers(slot, request)
        self.outputs = self._batch.run(range(self.slots), self._unrecorded, {"logits": logits[:, None]})
        tokens = self.outputs["tokens"][:, 0].copy()
        for slot, token in enumerate(tokens.tolist()):
            if token < 0 and self._unrecorded[slot]:
                self.errors[slot] = FAILURES[self.outputs["status"][slot, 0]]
            self._unrecorded[slot] = [token] if token >= 0 else []
        for slot, request in self._watched.items():
            request.tokens += self._unrecorded[slot]
        return tokens
