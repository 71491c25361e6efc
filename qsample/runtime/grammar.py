"""`json_schema`, `regex` and `choices`, compiled and followed by llguidance."""

import json
from functools import lru_cache
from typing import Any

import numpy as np

from qsample.bundle import Manifest
from qsample.errors import QsampleError
from qsample.params import SamplingParams, grammar_field
from qsample.runtime.tokenizer import Tokenizer

MAX_CHARACTERS = 1 << 16
# One spelling of each document. Were whitespace free, a model could pad until its context was full.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class GrammarError(QsampleError):
    """Fails the one request that has this grammar."""


class Grammar:
    """A position in a grammar."""

    def __init__(self, matcher: Any, vocab_size: int) -> None:
        self._matcher, self._vocab_size = matcher, vocab_size

    def allowed(self) -> np.ndarray:
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise GrammarError(f"the grammar cannot go on: {_gist(self._matcher.get_error())}")
        return np.unpackbits(np.frombuffer(bits, np.uint8), count=self._vocab_size, bitorder="little").view(bool)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)  # a failure shows in the next `allowed`

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._vocab_size)


class Compiler:
    def __init__(self, tokenizer: Tokenizer, manifest: Manifest) -> None:
        try:
            import llguidance
        except ImportError as error:
            raise QsampleError("json_schema, regex and choices need llguidance: install the extra `guided`") from error
        if not (eos := list(manifest.generation.eos_token_ids)):
            raise QsampleError("json_schema, regex and choices need a model with an end-of-sequence token")
        self._library: Any = llguidance
        self._vocab_size = manifest.vocab_size
        try:
            self._tokens = llguidance.LLTokenizer(tokenizer.as_json(), n_vocab=manifest.vocab_size, eos_token=eos)
        except ValueError as error:
            raise QsampleError(f"llguidance cannot use this model's tokenizer: {_gist(str(error))}") from error
        self._compiled = lru_cache(32)(self._compile)

    def start(self, params: SamplingParams) -> Grammar:
        name = str(grammar_field(params))
        value = getattr(params, name)
        try:
            text = value if isinstance(value, str) else json.dumps(value, allow_nan=False, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise GrammarError(f"{name} is not valid: {_gist(str(error))}") from None
        if len(text) > MAX_CHARACTERS:
            raise GrammarError(f"{name} has {len(text)} characters, and the limit is {MAX_CHARACTERS}")
        return self._compiled(name, text).copy()

    def _compile(self, name: str, text: str) -> Grammar:
        matchers = self._library.LLMatcher
        try:
            if name == "json_schema":
                source = matchers.grammar_from_json_schema(text, defaults=_LAYOUT)
            elif name == "regex":
                source = matchers.grammar_from_regex(text)
            else:
                options = (json.dumps(choice, ensure_ascii=False) for choice in json.loads(text))
                source = matchers.grammar_from_lark(f"start: {' | '.join(options)}")
            matcher = matchers(self._tokens, source, log_level=0)
        except ValueError as error:
            raise GrammarError(f"{name} is not valid: {_gist(str(error))}") from None
        matcher.compute_bitmask()  # some limits are met only here
        if matcher.is_error():
            raise GrammarError(f"{name} is not valid: {_gist(matcher.get_error())}")
        return Grammar(matcher, self._vocab_size)


def _gist(message: str) -> str:
    """llguidance's errors go on to quote the grammar and the parser's state."""
    return " ".join(message.partition("<state>")[0].split())[:300]
