"""Beam search over the graph's top log-probabilities, with transformers' rules for scoring and stopping.

Each beam is a request in a slot of its own. It reports its best next tokens and waits. When all have, the best
continuations are chosen, and a beam that has none gives its slot to a beam that has several.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from qsample.errors import QsampleError
from qsample.limits import TOP_LOGPROBS
from qsample.params import SamplingParams
from qsample.runtime.bans import Bans, History
from qsample.runtime.constraints import Mask
from qsample.runtime.prefixes import common_length
from qsample.runtime.request import Request

TOO_FEW = f"beam search sees each beam's {TOP_LOGPROBS} likeliest tokens, and too many of them were forbidden"
_BEAM_PARAMS = SamplingParams(temperature=0, logprobs=TOP_LOGPROBS)
Fork = Callable[[Request, Request], None]  # makes the second request a copy of the first, slot and all


class Candidate(NamedTuple):
    """A beam and a token to follow it."""

    score: float  # the sum of the output's log-probabilities
    beam: Request
    token: int


class Hypothesis(NamedTuple):
    """A finished sequence."""

    score: float  # after the length penalty
    tokens: list[int]
    top_logprobs: list[dict[int, float]]  # for each token, the alternatives that its beam reported


class Search:
    def __init__(self, requests: list[Request], bans: Bans | None) -> None:
        """Start a search for the caller's `requests`, which take no slot and get the best hypotheses at the end."""
        first = requests[0]
        self.requests = requests
        self.beams = [_new_beam(first, paused=index > 0) for index in range(first.params.num_beams)]
        self._history = None if bans is None else History(bans)  # moved to each beam in turn
        self._params = first.params
        self._stop_ids = first.stop_ids
        self._scores = {self.beams[0]: 0.0}  # the score of each beam that is not paused
        self._hypotheses: list[Hypothesis] = []

    @property
    def is_ready(self) -> bool:
        """Whether every running beam has reported its next tokens."""
        return all(beam.has_reported for beam in self._scores)

    @property
    def is_finished(self) -> bool:
        return all(request.finish_reason for request in self.requests)

    def advance(self, fork: Fork) -> None:
        """Extend the beams by a token, or end the search."""
        width = len(self.beams)
        any_beam = next(iter(self._scores))
        length = any_beam.generated + 1
        is_last = len(any_beam.tokens) + 1 >= any_beam.max_length

        candidates = sorted(self._candidates(), key=lambda candidate: -candidate.score)
        survivors = [candidate for candidate in candidates if candidate.token not in self._stop_ids][:width]
        if self._may_miss_a_better_token(survivors):
            self.fail(QsampleError(TOO_FEW, field="num_beams"))
            return

        for score, beam, token in candidates[:width]:
            if is_last or token in self._stop_ids:
                finished = Hypothesis(self._penalised(score, length), [*beam.tokens, token], list(beam.top_logprobs))
                self._hypotheses.append(finished)
        self._hypotheses = sorted(self._hypotheses, key=lambda hypothesis: -hypothesis.score)[:width]

        if is_last or not survivors or not self._could_improve(survivors[0], length):
            self._finish()
        else:
            self._extend(survivors, fork)

    def fail(self, failure: QsampleError) -> None:
        for request in self.requests:
            if not request.finish_reason:
                request.fail(failure)

    def _candidates(self) -> Iterator[Candidate]:
        for beam, score in self._scores.items():
            allowed = self._allowed(beam.tokens)
            too_soon = self._stop_ids if beam.generated < (self._params.min_tokens or 0) else ()
            for token, logprob in beam.top_logprobs[-1].items():
                if token not in too_soon and (allowed is None or allowed[token]):
                    yield Candidate(score + logprob, beam, token)

    def _allowed(self, tokens: list[int]) -> Mask | None:
        history = self._history
        if history is None:
            return None
        history.truncate(common_length(history.tokens, tokens, len(tokens)))
        history.extend(tokens[len(history.tokens) :])
        return history.allowed()

    def _may_miss_a_better_token(self, survivors: list[Candidate]) -> bool:
        """Whether a token that no beam reported could belong among the survivors."""
        upper_bounds = [
            score + min(beam.top_logprobs[-1].values())
            for beam, score in self._scores.items()
            if len(beam.top_logprobs[-1]) == TOP_LOGPROBS
        ]
        if not upper_bounds:
            return False
        return len(survivors) < len(self.beams) or survivors[-1].score < max(upper_bounds)

    def _could_improve(self, best: Candidate, length: int) -> bool:
        if len(self._hypotheses) < len(self.beams):
            return True
        return self._penalised(best.score, length) > self._hypotheses[-1].score

    def _extend(self, survivors: list[Candidate], fork: Fork) -> None:
        parents = {candidate.beam for candidate in survivors}
        spare = [beam for beam in self.beams if beam not in parents]
        chosen: dict[Request, Candidate] = {}
        for candidate in survivors:
            beam = candidate.beam
            if beam in chosen:
                beam = spare.pop()
                fork(candidate.beam, beam)
            chosen[beam] = candidate
        for beam in self.beams:
            beam.paused = beam not in chosen
        for beam, candidate in chosen.items():
            beam.tokens.append(candidate.token)
        self._scores = {beam: candidate.score for beam, candidate in chosen.items()}

    def _penalised(self, score: float, length: int) -> float:
        penalty = self._params.length_penalty
        return score / length ** (1.0 if penalty is None else penalty)

    def _finish(self) -> None:
        for request, (_, tokens, reported) in zip(self.requests, self._hypotheses, strict=False):
            if request.finish_reason:
                continue
            request.tokens = tokens
            request.finish_reason = "stop" if tokens[-1] in self._stop_ids else "length"
            output = tokens[request.prompt_length :]
            request.logprobs = [top[token] for token, top in zip(output, reported, strict=True)]
            request.top_logprobs = [dict(list(top.items())[: self._params.logprobs]) for top in reported]
        self.fail(QsampleError("beam search found fewer sequences than n", field="n"))


def _new_beam(request: Request, paused: bool) -> Request:
    return replace(
        request,
        tokens=list(request.tokens),
        params=replace(_BEAM_PARAMS, adapter=request.params.adapter),
        logprobs=[],
        top_logprobs=[],
        is_beam=True,
        paused=paused,
    )
