"""Copy log-probabilities from a run's outputs to its requests, for sampled tokens and for prompt tokens."""

import math
from collections.abc import Sequence

import numpy as np

from qsample.backends import Arrays
from qsample.errors import ParameterError
from qsample.runtime.request import Request, Score

MAX_REPORTED = 1 << 20  # the most log-probabilities in a server's reply of several choices


def check_reply_size(requests: Sequence[Request]) -> None:
    """Refuse what could make a server's reply too large to hold. One choice always passes: the context bounds it."""
    counts = {"prompt_logprobs": 0, "logprobs": 0}
    for request in requests:
        lengths = {"prompt_logprobs": request.prompt_length, "logprobs": request.max_length - request.prompt_length}
        for name, length in lengths.items():
            if (alternatives := getattr(request.params, name)) is not None:
                counts[name] += length * (1 + alternatives)
    if len(requests) > 1 and (total := sum(counts.values())) > MAX_REPORTED:
        message = (
            f"a reply of several choices may hold {MAX_REPORTED} log-probabilities, and this one could hold {total}. "
            "Ask for fewer choices, alternatives or max_tokens."
        )
        raise ParameterError(message, field=max(counts, key=counts.__getitem__), code="reply_too_large")


def record_logprobs(request: Request, outputs: Arrays, row: int, position: int) -> None:
    request.logprobs.append(float(outputs["token_logprobs"][row, position]))
    if count := request.params.logprobs:
        ids, logprobs = outputs["top_ids"][row, position], outputs["top_logprobs"][row, position]
        request.top_logprobs.append(_best(ids, logprobs, count))


def targets_of(requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]] | None:
    """For each row, the prompt tokens that a run of `counts` tokens can score. None if no row wants scores."""
    if not any(request.lacks_scores for request in requests):
        return None
    targets = [
        request.tokens[request.fed + 1 : request.fed + 1 + count] if request.lacks_scores else []
        for request, count in zip(requests, counts, strict=True)
    ]
    return targets if any(targets) else None


def record_scores(request: Request, outputs: Arrays, row: int, count: int) -> bool:
    """Record the scores of `count` prompt tokens in the request. Returns False if the logits were not valid."""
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
