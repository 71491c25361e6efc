"""From a run's outputs to its requests' log-probabilities: of the tokens drawn, and of their prompts."""

import math
from collections.abc import Sequence

import numpy as np

from qsample.backends import Arrays
from qsample.runtime.request import Request, Score


def record_logprobs(request: Request, outputs: Arrays, row: int, position: int) -> None:
    request.logprobs.append(float(outputs["token_logprobs"][row, position]))
    if count := request.params.logprobs:
        ids, logprobs = outputs["top_ids"][row, position], outputs["top_logprobs"][row, position]
        request.top_logprobs.append(_best(ids, logprobs, count))


def targets_of(requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]] | None:
    """By row, the prompt's tokens that a run of `counts` tokens can score. None if no row wants any."""
    if not any(request.lacks_scores for request in requests):
        return None
    targets = [
        request.tokens[request.fed + 1 : request.fed + 1 + count] if request.lacks_scores else []
        for request, count in zip(requests, counts, strict=True)
    ]
    return targets if any(targets) else None


def record_scores(request: Request, outputs: Arrays, row: int, count: int) -> bool:
    """False if the logits were not valid."""
    of_targets, wanted = outputs["target_logprobs"][row, :count], request.params.prompt_logprobs
    if np.isnan(of_targets).any():
        return False
    for at, logprob in enumerate(of_targets.tolist()):
        top = _best(outputs["scored_ids"][row, at], outputs["scored_logprobs"][row, at], wanted) if wanted else {}
        request.scores.append(Score(logprob, top))
    return True


def _best(ids: np.ndarray, logprobs: np.ndarray, count: int) -> dict[int, float]:
    possible = [pair for pair in zip(ids.tolist(), logprobs.tolist(), strict=True) if pair[1] > -math.inf]
    possible.sort(key=lambda pair: (-pair[1], pair[0]))
    return dict(possible[:count])
