"""`suppress_tokens`, `bad_words` and `no_repeat_ngram_size`: tokens that may not come next, as in transformers."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

_BASE, _MODULUS = 0x9E3779B97F4A7C15F39CC0605CEDC835, 2**127 - 1  # parameters of the rolling hash of an n-gram


@dataclass
class _Ending:
    """A node of the trie of bad words, which is keyed by each word's tokens from last to first."""

    banned: list[int] = field(default_factory=list)
    before: dict[int, "_Ending"] = field(default_factory=dict)


class Bans:
    """The rules that ban tokens. Requests with the same parameters share one instance."""

    def __init__(
        self,
        suppressed: Iterable[int],
        words: Iterable[Sequence[int]],
        ngram: int,
        eos: Container[int],
        vocab_size: int,
    ) -> None:
        self.ngram, self.words = ngram, _Ending()
        self.ever_allowed = np.ones(vocab_size, bool)
        self.ever_allowed[list(suppressed)] = False
        for *start, last in words:
            node = self.words
            for token in reversed(start):
                node = node.before.get(token) or node.before.setdefault(token, _Ending())
            if start:
                node.banned.append(last)
            elif last not in eos:  # or the request could never end
                self.ever_allowed[last] = False


class History:
    """One sequence's tokens, indexed so that finding its banned tokens costs the same at any length."""

    def __init__(self, bans: Bans) -> None:
        self._bans = bans
        self.tokens: list[int] = []
        self._hashes = [0]  # the hash of each prefix of `tokens`
        self._shift = pow(_BASE, max(0, bans.ngram - 1), _MODULUS)
        self._followers: dict[int, Counter[int]] = defaultdict(Counter)  # the tokens seen after each (n - 1)-gram

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if (run := self._last_run()) is not None:
                self._followers[run][token] += 1
            self.tokens.append(token)
            self._hashes.append((self._hashes[-1] * _BASE + token + 1) % _MODULUS)

    def truncate(self, length: int) -> None:
        while len(self.tokens) > length:
            token = self.tokens.pop()
            self._hashes.pop()
            if (run := self._last_run()) is not None:
                self._followers[run][token] -= 1

    def allowed(self) -> np.ndarray:
        """A mask [V] that is true for the tokens that may come next."""
        mask, node = self._bans.ever_allowed.copy(), self._bans.words
        for token in reversed(self.tokens):
            if token not in node.before:
                break
            node = node.before[token]
            mask[node.banned] = False
        if (run := self._last_run()) in self._followers:
            mask[list(+self._followers[run])] = False
        return mask

    def _last_run(self) -> int | None:
        ngram = self._bans.ngram
        if not 0 < ngram <= len(self._hashes):
            return None
        return (self._hashes[-1] - self._hashes[-ngram] * self._shift) % _MODULUS
