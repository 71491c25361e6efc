"""`suppress_tokens`, `bad_words` and `no_repeat_ngram_size`: tokens that may not come next, as in transformers."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

import numpy as np


class Bans:
    def __init__(
        self, suppressed: Iterable[int], words: Iterable[Sequence[int]], ngram: int, eos: Container[int]
    ) -> None:
        self._always, self._ngram = list(suppressed), ngram
        self._after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *start, last in words:
            if start:
                self._after[tuple(start)].append(last)
            elif last not in eos:  # or the request could never end
                self._always.append(last)
        self._lengths = {len(start) for start in self._after}

    def after(self, tokens: list[int]) -> list[int]:
        """`tokens` is the prompt and the output so far."""
        banned = list(self._always)
        for length in self._lengths:
            if length <= len(tokens):
                banned += self._after.get(tuple(tokens[-length:]), ())
        if 0 < self._ngram <= len(tokens):
            ngrams = np.lib.stride_tricks.sliding_window_view(np.array(tokens), self._ngram)
            banned += ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(1), -1].tolist()
        return banned
