"""The sampling rules in float64, written for clarity and sharing nothing with the product."""

from collections import Counter

import numpy as np
from scipy import special, stats


def adjusted(logits, params, prompt=(), output=(), forbidden=()):
    x = np.array(logits, np.float64)
    for token, bias in (params.logit_bias or {}).items():
        x[token] += bias
    x[list(forbidden)] = -np.inf
    if len(output) < (params.min_tokens or 0):
        x[list(params.stop_token_ids or ())] = -np.inf
    sequence = [*prompt, *output]
    if params.repeat_last_n not in (None, -1):
        prompt, output = (), sequence[max(0, len(sequence) - params.repeat_last_n) :]
    penalty = params.repetition_penalty or 1
    for token in {*prompt, *output}:
        x[token] = x[token] / penalty if x[token] > 0 else x[token] * penalty
    for token, count in Counter(output).items():
        x[token] -= (params.presence_penalty or 0) + count * (params.frequency_penalty or 0)
    for token, amount in dry(sequence, params).items():
        x[token] -= amount
    if (params.top_n_sigma or 0) > 0:
        x[x < x.max() - params.top_n_sigma * x[x > -np.inf].std()] = -np.inf
    return x


def dry(sequence, params):
    """The penalty of each token that would extend a repeated run. The breakers must be given as ids."""
    base = 1.75 if params.dry_base is None else params.dry_base
    allowed = 2 if params.dry_allowed_length is None else params.dry_allowed_length
    if not params.dry_multiplier or base < 1:
        return {}
    breakers = [list(each) for each in params.dry_sequence_breakers or ()]
    ends = [end for end in range(len(sequence) + 1) for each in breakers if sequence[:end][-len(each) :] == each]
    unbroken = len(sequence) - max(ends, default=0)
    if params.dry_penalty_last_n not in (None, -1):
        sequence = sequence[max(0, len(sequence) - params.dry_penalty_last_n) :]
    penalties = {}
    for place in range(1, len(sequence)):
        length = 0
        while length < min(place, unbroken) and sequence[place - 1 - length] == sequence[-1 - length]:
            length += 1
        if length >= allowed and [sequence[place]] not in breakers:
            amount = min(params.dry_multiplier * base ** min(length - allowed, 256), 1e30)
            penalties[sequence[place]] = max(amount, penalties.get(sequence[place], 0))
    return penalties


def distribution(logits, params, prompt=(), output=(), forbidden=(), max_top_k=512, nudge=0.0):
    """`nudge` loosens (or, if negative, tightens) the filters, to tell tokens that sit right on a threshold."""
    x = adjusted(logits, params, prompt, output, forbidden)
    if params.top_k == 1 or params.top_p == 0:
        return np.eye(1, len(x), np.argmax(x))[0]
    untempered, x = x, (x - x.max()) / (params.temperature or 1)
    if 0 < (params.top_k or 0) < len(x):
        x[x < np.sort(x)[-min(params.top_k, max_top_k)]] = -np.inf
    p = np.exp(x) / np.exp(x).sum()
    if params.top_p is not None and params.top_p < 1:
        ascending = np.sort(p)
        from_here_up = np.append(np.cumsum(ascending[::-1])[::-1], 0)
        strictly_larger = from_here_up[np.searchsorted(ascending, p, side="right")]
        p[(strictly_larger >= params.top_p + nudge) & (strictly_larger > 0)] = 0
    p[p < min(1, (params.min_p or 0) * (1 - nudge)) * p.max()] = 0
    if params.typical_p is not None and params.typical_p < 1 and params.temperature != 0:
        p[~typical(p / p.sum(), params.typical_p + nudge)] = 0
    kept = np.where(p > 0, untempered, -np.inf)
    chance, threshold = params.xtc_probability or 0, 0.1 if params.xtc_threshold is None else params.xtc_threshold
    choices = kept[special.softmax(kept) >= threshold * (1 + nudge)]
    without_top = np.where(kept > choices.min(), -np.inf, kept) if len(choices) and threshold <= 0.5 else kept

    def tempered(x):
        if params.temperature == 0:
            return np.eye(1, len(x), np.argmax(x))[0]
        return special.softmax((x - x.max()) / (params.temperature or 1))

    return (1 - chance) * tempered(kept) + chance * tempered(without_top)


def typical(p, mass):
    """Whether each token is among those nearest to the entropy that hold `mass`."""
    with np.errstate(divide="ignore"):
        distance = np.abs(-np.log(p) - stats.entropy(p))
    order = np.argsort(distance)
    return distance <= distance[order][min(np.searchsorted(np.cumsum(p[order]), mass), len(p) - 1)]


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
