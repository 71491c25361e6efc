"""Follow a grammar token by token, with llguidance."""

import copy
import importlib.util
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from qsample.errors import QsampleError
from qsample.params import SamplingParams, grammar_field
from qsample.text import parameter_grammar, reply_grammar
from qsample.text.call_grammar import TOOLS
from qsample.text.grammar_source import GrammarError, as_text, gist, new_matcher, tried_source
from qsample.text.notations.plain import Kinds
from qsample.text.spelling import Spelling
from qsample.text.tools import Schema, outline_of, simplified
from qsample.text.turn import Turn

_GRAMMARS = "json_schema, regex, choices, grammar and tools"
_MODULES = ("llguidance", "referencing", "regex")
# The CPU time for one mask of a `grammar`. llguidance's limits let an ambiguous one hold up the batch for far longer.
MASK_SECONDS = 0.1
_NOT_TEXT = b"\xff"  # how llguidance's spelling of a special token begins
_TOKENS_A_MASK = 256  # when an output is read again. Only a mask gives llguidance's lexer new fuel


class _Compiled:
    """The source of one grammar's matchers.

    Even a deep copy of a matcher shares its lexer, which makes masks quicker. But once any copy exceeds one of the
    lexer's limits, or all of them do together, every copy fails for good.
    """

    def __init__(self, new: Callable[[], Any]) -> None:
        self._new, self._shared = new, new()

    def start(self) -> Any:
        self._shared = shared = self._shared or self._new()
        return shared.deep_copy()

    def start_alone(self, tokens: list[int]) -> Any:
        """Give up the shared lexer, which has failed. Return a matcher with one of its own, that has read `tokens`."""
        self._shared, matcher = None, self._new()
        for begin in range(0, len(tokens), _TOKENS_A_MASK):
            matcher.compute_bitmask()
            matcher.consume_tokens(tokens[begin : begin + _TOKENS_A_MASK])
        return matcher


def _has_failed_lexer(matcher: Any) -> bool:
    return bool(matcher.get_error().startswith("lexer error"))


class Grammar:
    """One output's position in a grammar, which says what tokens may come next."""

    def __init__(self, compiled: _Compiled, vocabulary: "_Vocabulary", field: str, tried: Mapping[str, Any]) -> None:
        """`tried` is what the grammar's trial gave."""
        self._compiled, self._vocabulary, self._field = compiled, vocabulary, field
        self._matcher: Any = None  # only a copy has one
        self._marks = tried.get("marks", [])
        self._spare: Grammar | None = None
        self._tokens: list[int] = []  # the output so far
        self.kinds: Mapping[str, Kinds] = tried.get("kinds", {})  # what a reader needs to know of each tool's schema

    def allowed(self) -> np.ndarray:
        bits, seconds = self._bits()
        if _has_failed_lexer(self._matcher):  # perhaps through another output
            self._matcher = self._compiled.start_alone(self._tokens)
            bits, seconds = self._bits()
        if self._matcher.is_error() and self._spare is not None:
            self._compiled, self._spare = self._spare._compiled, None
            self._matcher = self._compiled.start()
            self._matcher.consume_tokens(self._tokens)
            return self.allowed()
        if self._matcher.is_error():
            raise self._stuck(gist(self._matcher.get_error()))
        size = len(self._vocabulary.tokens)
        mask = np.unpackbits(np.frombuffer(bits, np.uint8), count=size, bitorder="little").view(bool)
        if self._field == "grammar":
            if seconds > MASK_SECONDS:
                raise self._stuck(f"it needs more than {MASK_SECONDS} seconds for one token. Make it less ambiguous.")
            # Lark's `~` matches any bytes, even those of a special token. Then it matches more than a reply's marks.
            if not self._marks or mask[self._other_tokens].any():
                mask[self._vocabulary.not_text] = False
            mask[self._vocabulary.eos] = self._matcher.is_accepting()
            if not mask.any():
                raise self._stuck(gist("NoExtension"))
        return mask

    def _bits(self) -> tuple[bytes, float]:
        """The next mask, and the CPU time that it took."""
        started = time.thread_time()
        return self._matcher.compute_bitmask(), time.thread_time() - started

    @cached_property
    def _other_tokens(self) -> np.ndarray:
        return np.setdiff1d(self._vocabulary.not_text, [*self._marks, *self._vocabulary.eos])

    def _stuck(self, reason: str) -> GrammarError:
        return GrammarError(f"the grammar cannot go on: {reason}", field=self._field)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)  # a failure shows in the next `allowed`
        self._tokens.append(token)

    def copy(self) -> "Grammar":
        twin = copy.copy(self)
        twin._matcher = self._compiled.start() if self._matcher is None else self._matcher.deep_copy()
        twin._tokens = list(self._tokens)
        return twin

    def with_spare(self, spare: "Grammar") -> "Grammar":
        """Return this grammar, with a looser one that takes over if it proves too complex during an output."""
        twin = copy.copy(self)
        twin._spare = spare
        return twin

    def can_begin_with(self, text: str) -> bool:
        return self._after(text) is not None

    def is_completed_by(self, text: str) -> bool:
        matcher = self._after(text)
        return matcher is not None and matcher.is_accepting()

    def _after(self, text: str) -> Any:
        matcher, ids = self._compiled.start(), self._vocabulary(text)
        if self._vocabulary.spell(ids) != text.encode():
            return None
        matcher.consume_tokens(ids)
        if _has_failed_lexer(matcher):
            matcher = self._compiled.start_alone(ids)
        return None if matcher.is_error() else matcher


class _Vocabulary:
    """Our tokenizer in llguidance's interface. Given a tokenizer.json, it would guess which tokens are special."""

    bos_token_id = None

    def __init__(self, spelling: Spelling, eos: Collection[int]) -> None:
        self._spelling = spelling
        self.eos, self.eos_token_id = list(eos), min(eos)
        self.tokens = [
            shown if shown and token not in eos else _NOT_TEXT + b"[%d]" % token
            for token, shown in enumerate(spelling.shown)
        ]
        self.not_text = np.flatnonzero([data.startswith(_NOT_TEXT) for data in self.tokens])

    def spell(self, ids: list[int]) -> bytes:
        return b"".join(self.tokens[token] for token in ids)

    def __call__(self, text: str) -> list[int]:
        return self._spelling.tokens_of(text)


class Compiler:
    def __init__(self, spelling: Spelling, eos: Collection[int]) -> None:
        for name in _MODULES:
            if importlib.util.find_spec(name) is None:
                raise QsampleError(f"{_GRAMMARS} need {name}: install the extra `guided`")
        if not eos:
            raise QsampleError(f"{_GRAMMARS} need a model with an end-of-sequence token")
        from llguidance import LLTokenizer, TokenizerWrapper

        self._vocabulary, self._special = _Vocabulary(spelling, eos), spelling.tokenizer.special
        self._tokens = LLTokenizer(TokenizerWrapper(self._vocabulary), eos_token=list(eos))
        self._outcome = lru_cache(32)(self._compile)

    def start(self, params: SamplingParams) -> Grammar:
        """Return the grammar of `params` at its start. Requests share it, so only a copy can be followed."""
        name = str(grammar_field(params))
        return self._start(name, parameter_grammar.tried, name, as_text(name, getattr(params, name)))

    def start_reply(self, turn: Turn, params: SamplingParams) -> Grammar:
        """Return the shared grammar of a reply that may reason and call tools, and whose text fits that of `params`."""
        field, markers = grammar_field(params), turn.markers(self._special)
        constraint = None if field is None else (field, as_text(field, getattr(params, field)))
        if turn.tools is None:
            return self._start(field or TOOLS, reply_grammar.tried, reply_grammar.describe(turn, markers, constraint))
        schemas, strict = turn.tools.schemas, turn.tools.strict
        as_text(TOOLS, {name: schema for name, schema in schemas.items() if name in strict})

        def loosened(loosen: Callable[[Schema], Schema]) -> Grammar:
            assert turn.tools is not None
            tools = turn.tools._replace(
                schemas={name: each if name in strict else loosen(each) for name, each in schemas.items()}
            )
            description = reply_grammar.describe(replace(turn, tools=tools), markers, constraint)
            return self._start(TOOLS, reply_grammar.tried, description, tools=len(schemas))

        # A tool that is not strict is enforced less, sooner than refused.
        with suppress(GrammarError):
            is_risky = any(simplified(each) != each for name, each in schemas.items() if name not in strict)
            return loosened(dict).with_spare(loosened(simplified)) if is_risky else loosened(dict)
        for loosen in (simplified, outline_of):
            with suppress(GrammarError):
                return loosened(loosen)
        return loosened(lambda _: {})

    def _start(self, name: str, trial: Callable[..., dict[str, Any]], *arguments: str, tools: int = 0) -> Grammar:
        outcome = self._outcome(name, trial, *arguments, tools=tools)
        if isinstance(outcome, str):
            raise GrammarError(outcome, field=name)
        return outcome

    def _compile(self, name: str, trial: Callable[..., dict[str, Any]], *arguments: str, tools: int) -> Grammar | str:
        """Return the grammar or the reason that it failed, so that failures, which can be slow, are cached too."""
        try:
            tried = tried_source(name, trial, *arguments, tools=tools)
            compiled = _Compiled(partial(new_matcher, name, self._tokens, tried["source"]))
            grammar = Grammar(compiled, self._vocabulary, name, tried)
            if name == "grammar":  # one that is too slow from the start fails here, and not once for each sample
                grammar.copy().allowed()
            return grammar
        except GrammarError as error:
            return str(error)
