"""DRY's sequence breakers. The sampler gets those that are one token, and the host watches for the longer ones."""

import re
from collections.abc import Sequence

import numpy as np

from qsample.errors import ParameterError
from qsample.limits import MAX_REPEAT
from qsample.params import PARAMETERS, SamplingParams, in_use
from qsample.text.spelling import Spelling

NAME = "dry_sequence_breakers"
Word = str | Sequence[int]


def words_of(params: SamplingParams, has_tokenizer: bool) -> Sequence[Word]:
    """The breakers that apply to a request. The usual ones are text, so a bundle with no tokenizer goes without."""
    usual, words = PARAMETERS[NAME].neutral, params.dry_sequence_breakers
    if "dry" not in in_use(params):
        return ()
    if words is None or words == usual:
        return usual if has_tokenizer else ()
    if not has_tokenizer and any(isinstance(word, str) for word in words):
        raise ParameterError(f"this bundle has no tokenizer, so {NAME} takes only lists of token ids", field=NAME)
    return words


class Breakers:
    def __init__(self, words: Sequence[Word], spelling: Spelling | None, vocab_size: int) -> None:
        texts = [word.encode(errors="replace") for word in words if isinstance(word, str)]
        runs = [list(word) for word in words if not isinstance(word, str)]
        if outside := [token for run in runs for token in run if token >= vocab_size]:
            message = f"token id {outside[0]} in {NAME} is outside the vocabulary (0 to {vocab_size - 1})"
            raise ParameterError(message, field=NAME)
        ids = [run[0] for run in runs if len(run) == 1]
        if spelling is not None and texts:
            any_text = re.compile(b"|".join(map(re.escape, texts)))
            ids += [token for token in range(vocab_size) if any_text.search(spelling.data(token))]
        self.ids = np.array(ids, int)  # those that hold a whole breaker
        self._spelling, self._texts = spelling, tuple(text for text in texts if len(text) > 1)
        self._runs = [run for run in runs if len(run) > 1]
        self._last_ids, self._last_bytes = {run[-1] for run in self._runs}, {text[-1:] for text in self._texts}

    @property
    def spans_tokens(self) -> bool:
        """Whether a breaker may take several tokens."""
        return bool(self._texts or self._runs)

    def latest_end(self, tokens: list[int], searched: int) -> int:
        """The position after the latest such breaker that ends past `searched`, or 0 if DRY could reach none."""
        ends = range(len(tokens), max(searched, len(tokens) - 2 * MAX_REPEAT), -1)
        return next((end for end in ends if self._is_end(tokens, end)), 0)

    def unbroken(self, tokens: list[int], drafts: list[int]) -> int:
        """How many `drafts` come before the first that would end such a breaker."""
        tail = tokens[-MAX_REPEAT:] + drafts
        first = len(tail) - len(drafts)
        return next((count for count in range(len(drafts)) if self._is_end(tail, first + count + 1)), len(drafts))

    def _is_end(self, tokens: list[int], end: int) -> bool:
        last = tokens[end - 1]
        if last in self._last_ids and any(tokens[max(0, end - len(run)) : end] == run for run in self._runs):
            return True
        if self._spelling is None or self._spelling.data(last)[-1:] not in self._last_bytes:
            return False
        written, longest = b"", max(map(len, self._texts))
        for token in reversed(tokens[max(0, end - longest) : end]):
            if len(written := self._spelling.data(token) + written) >= longest:
                break
        return written.endswith(self._texts)
