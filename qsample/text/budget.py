"""Close a model's reasoning once it has used its `thinking_token_budget`."""

import codecs
import copy

import numpy as np

from qsample.text.markup import Markers
from qsample.text.spelling import Spelling
from qsample.text.thoughts import Thoughts
from qsample.text.turn import Turn


class Budget:
    """Follows one output token by token, as a grammar does."""

    def __init__(self, tokens: int, turn: Turn, spelling: Spelling) -> None:
        self._left, self._spelling = tokens, spelling
        self._markers = Markers(turn.markers(spelling.tokenizer.special))
        self._thoughts = Thoughts(turn, self._markers)
        self._begun = b""  # the first bytes of a character

    @property
    def is_due(self) -> bool:
        """Whether the next token must be one that ends the reasoning."""
        return self._left <= 0 and bool(self._thoughts.way_out())

    def allowed(self) -> np.ndarray:
        if not self.is_due:
            return np.ones(len(self._spelling.shown), bool)
        due = self._thoughts.way_out()
        if self._begun:
            ids = self._spelling.continuations
        elif due[0] in self._markers.tokens:
            ids = [self._markers.tokens[due[0]]]
        else:
            text = next((due[:at] for at, each in enumerate(due) if each in self._markers.tokens), due)
            ids = self._spelling.tokens_of(text)[:1]
        mask = np.zeros(len(self._spelling.shown), bool)
        mask[ids] = True
        return mask

    def advance(self, token: int) -> None:
        if self._thoughts.has_ended:
            return
        self._left -= self._thoughts.is_reasoning
        data = self._begun + self._spelling.shown[token]
        text, used = codecs.utf_8_decode(data, "replace", token in self._markers.marks)
        self._begun = data[used:]
        self._thoughts.feed(text + self._markers.marks.get(token, ""), is_last=False)

    def copy(self) -> "Budget":
        twin = copy.copy(self)
        twin._thoughts = copy.copy(self._thoughts)
        return twin
