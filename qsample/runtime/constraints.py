"""The token masks of one request, for its next position and for those after each of its drafts."""

from contextlib import suppress

import numpy as np

from qsample.runtime.bans import Bans
from qsample.runtime.grammar import Grammar, GrammarError

Mask = np.ndarray | None  # [V], true where a token is allowed; None if all are


class Constraints:
    def __init__(self, bans: Bans | None, grammar: Grammar | None, prompt_length: int, vocab_size: int) -> None:
        self.bans, self._grammar, self._vocab_size = bans, grammar, vocab_size
        self._read = prompt_length  # of the request's tokens, by the grammar

    def masks(self, tokens: list[int], drafts: list[int]) -> list[Mask]:
        """One for the position after `tokens`, then one after each draft up to the first that is forbidden."""
        grammar = self._grammar
        if grammar is not None:
            for token in tokens[self._read :]:
                grammar.advance(token)
            self._read = len(tokens)
        masks = [self._mask(grammar, tokens)]
        if grammar is not None and drafts:
            grammar = grammar.copy()  # a draft leaves no trace, not even a limit that it ran into
        with suppress(GrammarError):
            for count, draft in enumerate(drafts, 1):
                if (last := masks[-1]) is not None and not last[draft]:
                    break
                if grammar is not None:
                    grammar.advance(draft)
                masks.append(self._mask(grammar, tokens + drafts[:count]))
        return masks

    def _mask(self, grammar: Grammar | None, tokens: list[int]) -> Mask:
        mask = None if grammar is None else grammar.allowed()
        if self.bans is not None and (banned := self.bans.after(tokens)):
            mask = np.ones(self._vocab_size, bool) if mask is None else mask
            mask[banned] = False
        return mask
