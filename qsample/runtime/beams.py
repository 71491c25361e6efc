"""Beam search over the graph's top log-probabilities, with transformers' rules for scoring and stopping.

Each beam is a request in a slot of its own. It reports its best next tokens and waits; when all have, the best
continuations are chosen, and a beam that has none gives its slot to a beam that has several.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from qsample.params import SamplingParams
from qsample.runtime.bans import Bans
from qsample.runtime.request import Request
from qsample.signature import TOP_LOGPROBS

TOO_FEW = f"beam search sees each beam's {TOP_LOGPROBS} likeliest tokens, and too many of them were forbidden"


class Path(NamedTuple):
    """A beam and a token to follow it."""

    score: float  # the sum of the output's log-probabilities
    beam: Request
    token: int


class Result(NamedTuple):
    score: float  # after the length penalty
    tokens: list[int]
    top_logprobs: list[dict[int, float]]  # for each token, those that the beam reported


class Search:
    def __init__(self, wanted: list[Request], bans: Bans | None) -> None:
        """`wanted` are the caller's requests. They take no slot, and are given the best results at the end."""
        first = wanted[0]
        self.wanted, self._bans, self._params = wanted, bans, first.params
        params = SamplingParams(temperature=0, logprobs=TOP_LOGPROBS)
        self.beams = [
            replace(
                first,
                tokens=list(first.tokens),
                params=params,
                logprobs=[],
                top_logprobs=[],
                search=self,
                paused=index > 0,
            )
            for index in range(first.params.num_beams)
        ]
        self._scores = {self.beams[0]: 0.0}  # of the beams that are running
        self._results: list[Result] = []
        for request in wanted:
            request.search = self

    @property
    def ready(self) -> bool:
        return all(len(beam.top_logprobs) > beam.generated for beam in self._scores)

    def advance(self) -> Iterator[tuple[Request, Request]]:
        """Extend the beams by a token, or end the search. Yields each (source, target) whose slot must be copied."""
        width, some = len(self.beams), next(iter(self._scores))
        length, is_last = some.generated + 1, len(some.tokens) + 1 >= some.max_length
        paths = sorted(self._paths(), key=lambda path: -path.score)
        going = [path for path in paths if path.token not in some.stop_ids][:width]
        unseen = [
            score + min(beam.top_logprobs[-1].values())
            for beam, score in self._scores.items()
            if len(beam.top_logprobs[-1]) == TOP_LOGPROBS
        ]
        if unseen and (len(going) < width or going[-1].score < max(unseen)):
            return self.fail(TOO_FEW)

        for score, beam, token in paths[:width]:
            if is_last or token in some.stop_ids:
                self._results.append(
                    Result(self._penalised(score, length), [*beam.tokens, token], list(beam.top_logprobs))
                )
        self._results = sorted(self._results, key=lambda result: -result.score)[:width]
        is_full = len(self._results) == width
        if is_last or not going or (is_full and self._penalised(going[0].score, length) <= self._results[-1].score):
            return self._finish()

        spare = [beam for beam in self.beams if all(path.beam is not beam for path in going)]
        chosen: dict[Request, Path] = {}
        for path in going:
            beam = spare.pop() if path.beam in chosen else path.beam
            if beam is not path.beam:
                beam.tokens, beam.fed, beam.top_logprobs = (
                    list(path.beam.tokens),
                    path.beam.fed,
                    list(path.beam.top_logprobs),
                )
                yield path.beam, beam
            chosen[beam] = path
        for beam in self.beams:
            beam.paused = beam not in chosen
        for beam, path in chosen.items():
            beam.tokens.append(path.token)
        self._scores = {beam: path.score for beam, path in chosen.items()}

    def fail(self, error: str) -> None:
        for request in self.wanted:
            if not request.finish_reason:
                request.finish_reason, request.error = "error", error

    def _paths(self) -> Iterator[Path]:
        for beam, score in self._scores.items():
            banned = set(self._bans.after(beam.tokens) if self._bans else ())
            if beam.generated < (self._params.min_tokens or 0):
                banned |= beam.stop_ids
            yield from (
                Path(score + p, beam, token) for token, p in beam.top_logprobs[-1].items() if token not in banned
            )

    def _penalised(self, score: float, length: int) -> float:
        penalty = self._params.length_penalty
        return score / length ** (1.0 if penalty is None else penalty)

    def _finish(self) -> None:
        for request, (_, tokens, reported) in zip(self.wanted, self._results, strict=False):
            if not request.finish_reason:
                request.tokens, request.finish_reason = tokens, "stop" if tokens[-1] in request.stop_ids else "length"
                output = tokens[request.prompt_length :]
                request.logprobs = [top[token] for token, top in zip(output, reported, strict=True)]
                request.top_logprobs = [dict(list(top.items())[: self._params.logprobs]) for top in reported]
        self.fail("beam search found fewer sequences than n")
