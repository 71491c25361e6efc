"""The token masks of one request, for its next position and for those after each of its drafts."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from qsample.runtime.bans import Bans, History
from qsample.text.budget import Budget
from qsample.text.grammar import Grammar
from qsample.text.grammar_source import GrammarError

Mask = np.ndarray  # [V], true where a token is allowed


class Followers(NamedTuple):
    """The rules that follow an output token by token. A request's samples share them until each begins."""

    grammar: Grammar | None
    budget: Budget | None

    def copy(self) -> "Followers":
        return Followers(self.grammar and self.grammar.copy(), self.budget and self.budget.copy())

    def advance(self, token: int) -> None:
        if self.grammar is not None:
            self.grammar.advance(token)
        if self.budget is not None:
            self.budget.advance(token)


class Constraints:
    def __init__(
        self, bans: Bans | None, followers: Followers, prompt_length: int, stop_ids: Iterable[int], min_tokens: int
    ) -> None:
        self._history = None if bans is None else History(bans)
        self._followers, self._is_shared = followers, True
        self._read = prompt_length  # how many of the request's tokens the followers have read
        self._stop_ids = list(stop_ids)
        # A finished grammar must be allowed to stop before min_tokens, so the masks apply it in place of the graph.
        self.applies_min_tokens = followers.grammar is not None
        self._least_length = prompt_length + min_tokens * self.applies_min_tokens

    def masks(self, tokens: list[int], drafts: list[int]) -> list[Mask]:
        """The mask for the position after `tokens`, then one after each draft up to the first that is forbidden."""
        followers, history = self._caught_up(tokens), self._history
        masks = [self._mask(followers, len(tokens))]
        if drafts:
            followers = followers.copy()  # so that a draft changes nothing, even if it hits one of the grammar's limits
        with suppress(GrammarError):
            for length, draft in enumerate(drafts, len(tokens) + 1):
                if not masks[-1][draft]:
                    break
                followers.advance(draft)
                if history is not None:
                    history.extend([draft])
                masks.append(self._mask(followers, length))
        if history is not None:
            history.truncate(len(tokens))
        return masks

    def _caught_up(self, tokens: list[int]) -> Followers:
        if self._history is not None:
            self._history.extend(tokens[len(self._history.tokens) :])
        if self._is_shared:  # copied only now, so that requests which wait for a slot take no memory
            self._followers, self._is_shared = self._followers.copy(), False
        for token in tokens[self._read :]:
            self._followers.advance(token)
        self._read = len(tokens)
        return self._followers

    def _mask(self, followers: Followers, length: int) -> Mask:
        grammar, budget = followers
        is_due = budget is not None and budget.is_due  # then no ban may keep the reasoning open
        rules = (grammar, budget, None if is_due else self._history)
        mask, *others = [rule.allowed() for rule in rules if rule is not None]
        for other in others:
            mask &= other
        if length < self._least_length and np.count_nonzero(mask) > np.count_nonzero(mask[self._stop_ids]):
            mask[self._stop_ids] = False
        return mask
