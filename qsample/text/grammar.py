"""Follow a grammar token by token, with llguidance."""

import time
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import numpy as np

from qsample.errors import QsampleError
from qsample.params import SamplingParams, grammar_field
from qsample.text import reply_grammar
from qsample.text.grammar_source import GrammarError, as_text, gist, new_matcher, tried_source, try_parameter
from qsample.text.spelling import Spelling
from qsample.text.turn import Turn

_GRAMMARS = "json_schema, regex, choices, grammar and tools"
# The CPU time for one mask of a `grammar`. llguidance's limits let an ambiguous one hold up the batch for far longer.
MASK_SECONDS = 0.1
_NOT_TEXT = b"\xff"  # how llguidance's spelling of a special token begins


class Grammar:
    """One output's position in a grammar, which says what tokens may come next."""

    def __init__(self, matcher: Any, vocabulary: "_Vocabulary", field: str) -> None:
        self._matcher, self._vocabulary, self._field = matcher, vocabulary, field

    def allowed(self) -> np.ndarray:
        started = time.thread_time()
        bits, size = self._matcher.compute_bitmask(), len(self._vocabulary.tokens)
        if self._matcher.is_error():
            raise self._stuck(gist(self._matcher.get_error()))
        mask = np.unpackbits(np.frombuffer(bits, np.uint8), count=size, bitorder="little").view(bool)
        if self._field == "grammar":
            if time.thread_time() - started > MASK_SECONDS:
                raise self._stuck(f"it needs more than {MASK_SECONDS} seconds for one token. Make it less ambiguous.")
            mask[self._vocabulary.not_text] = False  # Lark's `~` matches any bytes, even those of a special token
            mask[self._vocabulary.eos] = self._matcher.is_accepting()
            if not mask.any():
                raise self._stuck(gist("NoExtension"))
        return mask

    def _stuck(self, reason: str) -> GrammarError:
        return GrammarError(f"the grammar cannot go on: {reason}", field=self._field)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)  # a failure shows in the next `allowed`

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._vocabulary, self._field)

    def is_completed_by(self, text: str) -> bool:
        matcher, ids = self._matcher.deep_copy(), self._vocabulary(text)
        return self._vocabulary.spell(ids) == text.encode() and matcher.consume_tokens(ids) and matcher.is_accepting()


class _Vocabulary:
    """Our tokenizer in llguidance's interface. Given a tokenizer.json, it would guess which tokens are special."""

    bos_token_id = None

    def __init__(self, spelling: Spelling, eos: Collection[int]) -> None:
        self._literal = spelling.tokenizer.literal
        self.eos, self.eos_token_id = list(eos), min(eos)
        self.tokens = [
            shown if shown and token not in eos else _NOT_TEXT + b"[%d]" % token
            for token, shown in enumerate(spelling.shown)
        ]
        self.not_text = np.flatnonzero([data.startswith(_NOT_TEXT) for data in self.tokens])
        self._ids = {data: token for token, data in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))

    def spell(self, ids: list[int]) -> bytes:
        return b"".join(self.tokens[token] for token in ids)

    def __call__(self, text: str) -> list[int]:
        """Return tokens that spell exactly `text` in the middle of an output, preferring the tokenizer's choice."""
        data = text.encode()
        for before in ("", "\n"):  # the newline absorbs the space that some tokenizers start a text with
            ids = [token for token in self._literal.encode(before + text) if token < len(self.tokens)]
            for start in range(min(len(ids), 4 * len(before)) + 1):
                if self.spell(ids[start:]) == data:
                    return ids[start:]
        return self._longest_first(data)

    def _longest_first(self, data: bytes) -> list[int]:
        """Tokenize greedily, longest token first, until no token matches the rest of `data`."""
        ids, at = [], 0
        while piece := next(
            filter(self._ids.__contains__, (data[at : at + n] for n in range(self._longest, 0, -1))), b""
        ):
            ids.append(self._ids[piece])
            at += len(piece)
        return ids


class Compiler:
    def __init__(self, spelling: Spelling, eos: Collection[int]) -> None:
        try:
            from llguidance import LLTokenizer, TokenizerWrapper
        except ImportError as error:
            raise QsampleError(f"{_GRAMMARS} need llguidance: install the extra `guided`") from error
        if not eos:
            raise QsampleError(f"{_GRAMMARS} need a model with an end-of-sequence token")
        self._vocabulary, self._special = _Vocabulary(spelling, eos), spelling.tokenizer.special
        self._tokens = LLTokenizer(TokenizerWrapper(self._vocabulary), eos_token=list(eos))
        self._outcome = lru_cache(32)(self._compile)

    def start(self, params: SamplingParams) -> Grammar:
        """Return the grammar of `params` at its start. Requests share it, so copy it before advancing it."""
        name = str(grammar_field(params))
        return self._start(name, as_text(name, getattr(params, name)))

    def start_reply(self, turn: Turn, params: SamplingParams) -> Grammar:
        """Return the shared grammar of a reply that may call tools, and whose text fits any `json_schema`."""
        document = None if params.json_schema is None else as_text("json_schema", params.json_schema)
        return self._start(reply_grammar.TOOLS, reply_grammar.describe(turn, turn.markers(self._special), document))

    def _start(self, name: str, text: str) -> Grammar:
        outcome = self._outcome(name, text)
        if isinstance(outcome, str):
            raise GrammarError(outcome, field=name)
        return outcome

    def _compile(self, name: str, text: str) -> Grammar | str:
        """Return the grammar or the reason that it failed, so that failures, which can be slow, are cached too."""
        try:
            if name == reply_grammar.TOOLS:
                source = tried_source(name, reply_grammar.tried, text)
            else:
                source = tried_source(name, try_parameter, name, text)
            grammar = Grammar(new_matcher(name, self._tokens, source), self._vocabulary, name)
            if name == "grammar":  # one that is too slow from the start fails here, and not once for each sample
                grammar.copy().allowed()
            return grammar
        except GrammarError as error:
            return str(error)
