"""The sampling rules in float64, written for clarity and sharing nothing with the product."""

from collections import Counter

import numpy as np
from scipy import stats


def adjusted(logits, params, prompt=(), output=(), forbidden=()):
    x = np.array(logits, np.float64)
    for token, bias in (params.logit_bias or {}).items():
        x[token] += bias
    x[list(forbidden)] = -np.inf
    if len(output) < (params.min_tokens or 0):
        x[list(params.stop_token_ids or ())] = -np.inf
    penalty = params.repetition_penalty or 1
    for token in {*prompt, *output}:
        x[token] = x[token] / penalty if x[token] > 0 else x[token] * penalty
    for token, count in Counter(output).items():
        x[token] -= (params.presence_penalty or 0) + count * (params.frequency_penalty or 0)
    return x


def distribution(logits, params, prompt=(), output=(), forbidden=(), max_top_k=512, nudge=0.0):
    """`nudge` loosens (or, if negative, tightens) top-p and min-p, to tell tokens that sit right on a threshold."""
    x = adjusted(logits, params, prompt, output, forbidden)
    if params.temperature == 0 or params.top_k == 1 or params.top_p == 0:
        return np.eye(1, len(x), np.argmax(x))[0]
    x = (x - x.max()) / (params.temperature or 1)
    if 0 < (params.top_k or 0) < len(x):
        x[x < np.sort(x)[-min(params.top_k, max_top_k)]] = -np.inf
    p = np.exp(x) / np.exp(x).sum()
    if params.top_p is not None and params.top_p < 1:
        ascending = np.sort(p)
        from_here_up = np.append(np.cumsum(ascending[::-1])[::-1], 0)
        strictly_larger = from_here_up[np.searchsorted(ascending, p, side="right")]
        p[(strictly_larger >= params.top_p + nudge) & (strictly_larger > 0)] = 0
    p[p < min(1, (params.min_p or 0) * (1 - nudge)) * p.max()] = 0
    return p / p.sum()


def chi_square(tokens, probs):
    """The p-value of `tokens` under `probs`. Rare tokens are pooled, in order of probability, into bins of ten."""
    counts = np.bincount(np.ravel(tokens), minlength=len(probs))
    assert not counts[probs == 0].any(), "a token outside the support was drawn"
    order = np.argsort(probs)[np.count_nonzero(probs == 0) :]
    observed, expected = [0], [0.0]
    for token in order:
        if expected[-1] >= 10:
            observed.append(0)
            expected.append(0.0)
        observed[-1] += counts[token]
        expected[-1] += probs[token] * counts.sum()
    return stats.chisquare(observed, expected).pvalue
