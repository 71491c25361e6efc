"""The token masks of one request, for its next position and for those after each of its drafts."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from qsample.runtime.bans import Bans, History
from qsample.text.grammar import Grammar
from qsample.text.grammar_source import GrammarError

Mask = np.ndarray  # [V], true where a token is allowed


class Constraints:
    def __init__(
        self, bans: Bans | None, grammar: Grammar | None, prompt_length: int, stop_ids: Iterable[int], min_tokens: int
    ) -> None:
        self._history = None if bans is None else History(bans)
        self._grammar, self._is_shared = grammar, True
        self._read = prompt_length  # how many of the request's tokens the grammar has read
        self._stop_ids = list(stop_ids)
        # A finished grammar must be allowed to stop before min_tokens, so the masks apply it in place of the graph.
        self.applies_min_tokens = grammar is not None
        self._least_length = prompt_length + min_tokens * self.applies_min_tokens

    def masks(self, tokens: list[int], drafts: list[int]) -> list[Mask]:
        """The mask for the position after `tokens`, then one after each draft up to the first that is forbidden."""
        grammar, history = self._caught_up(tokens), self._history
        masks = [self._mask(grammar, len(tokens))]
        if grammar is not None and drafts:
            grammar = grammar.copy()  # so that a draft changes nothing, even if it hits one of the grammar's limits
        with suppress(GrammarError):
            for length, draft in enumerate(drafts, len(tokens) + 1):
                if not masks[-1][draft]:
                    break
                if grammar is not None:
                    grammar.advance(draft)
                if history is not None:
                    history.extend([draft])
                masks.append(self._mask(grammar, length))
        if history is not None:
            history.truncate(len(tokens))
        return masks

    def _caught_up(self, tokens: list[int]) -> Grammar | None:
        if self._history is not None:
            self._history.extend(tokens[len(self._history.tokens) :])
        if self._grammar is not None:
            if self._is_shared:  # copied only now, so that requests which wait for a slot take no memory
                self._grammar, self._is_shared = self._grammar.copy(), False
            for token in tokens[self._read :]:
                self._grammar.advance(token)
            self._read = len(tokens)
        return self._grammar

    def _mask(self, grammar: Grammar | None, length: int) -> Mask:
        mask, *others = [rule.allowed() for rule in (grammar, self._history) if rule is not None]
        for other in others:
            mask &= other
        if length < self._least_length and np.count_nonzero(mask) > np.count_nonzero(mask[self._stop_ids]):
            mask[self._stop_ids] = False
        return mask
