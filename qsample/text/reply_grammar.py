"""The grammar of a chat's reply: reasoning is free, a call fits its tool's schema, and text fits any constraint."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from qsample.text import grammar_source, parameter_grammar
from qsample.text.call_grammar import TOOLS, Calls
from qsample.text.lark import ANY_TEXT, SPACE, Lark, either, escaped
from qsample.text.markup import ANY_SPACE, BLANKS, MAY_SPACE, Atoms, Markers
from qsample.text.turn import Turn

_ANSWER = "answer"  # the name of a user's own grammar within a reply's

Constraint = tuple[str, str] | None  # the name of a parameter that is a grammar, and its value as text


def describe(turn: Turn, markers: Mapping[str, int], constraint: Constraint) -> str:
    """Serialize all that a reply's grammar depends on."""
    return json.dumps([msgspec.to_builtins(turn), markers, constraint])


def tried(description: str) -> dict[str, Any]:
    """Return the `source` for what `describe` wrote, with its `kinds` and `marks`. This runs in a confined process."""
    described, tokens, constraint = json.loads(description)
    reply = _Reply(msgspec.convert(described, Turn), Markers(tokens), constraint)
    try:
        grammar_source.try_source(
            TOOLS if reply.calls or not constraint else constraint[0], reply.source(is_trial=True)
        )
    except grammar_source.GrammarError:
        if reply.calls:
            reply.calls.check_each()
        raise
    kinds = reply.calls.kinds if reply.calls else {}
    return {"source": reply.source(is_trial=False), "kinds": kinds, "marks": list(tokens.values())}


class _Reply:
    def __init__(self, turn: Turn, markers: Markers, constraint: Constraint) -> None:
        self._turn, self._markers, self._lark = turn, markers, Lark()
        self.calls = Calls(turn, self._lark, markers) if turn.tools else None
        self._must_call = bool(turn.tools and turn.tools.is_required)
        self._is_free = constraint is None and not self._must_call  # whether the reply may end anywhere in its text
        self._free = self._lark.terminal(ANY_TEXT)
        self._own_grammar, self._constrained = None, None
        if constraint is not None and constraint[0] == "json_schema":
            self._constrained = parameter_grammar.document(self._lark, constraint[1])
        elif constraint is not None:
            self._own_grammar, self._constrained = parameter_grammar.as_lark(*constraint), f"@{_ANSWER}"
        self._start = self._messages() if turn.has_headers else self._blocks()

    def source(self, is_trial: bool) -> str:
        grammars = [{"lark_grammar": self._lark.source(self._start, is_trial)}]
        grammars += [{"name": _ANSWER, "lark_grammar": self._own_grammar}] if self._own_grammar else []
        return json.dumps({"grammars": grammars})

    def _blocks(self) -> str:
        """The reasoning, if there is any, lies between two marks, and the answer follows it."""
        turn, markers = self._turn, self._markers
        if turn.reasoning is None:
            return self._answer()
        gap = f"/[{escaped(turn.gap)}]{{0,8}}/" if turn.gap and self._constrained else ""
        thinking = [f"{self._up_to(self._free, markers.exact(turn.reasoning.closing))} {gap} {self._answer()}"]
        for syntax, begun in turn.interruptions(markers):
            assert self.calls is not None
            thinking.append(f"{self._up_to(self._free, begun)} {self.calls.after(syntax, begun)}")
        thinking += [self._free] * self._is_free
        if turn.is_reasoning:
            return either(thinking)
        opening = (MAY_SPACE,) * (turn.gap == BLANKS) + markers.exact(turn.reasoning.opening)
        pieces = markers.pieces(opening, ANY_SPACE if self._is_free else SPACE)
        is_text = markers.exact(turn.reasoning.opening)[0] not in markers.tokens
        unreasoned = self._answer(*[f"({pieces[0]} {ANY_TEXT})"] * is_text)
        return f"{' '.join(pieces)} {either(thinking)} | {unreasoned}"

    def _messages(self) -> str:
        """The reasoning, a preamble, and the answer or a call are each a message with a header."""
        form, markers = self._turn.reasoning, self._markers
        assert form is not None
        ways = [self.calls.at_once()] if self.calls else []
        for header in () if self._must_call else form.answers:
            ways.append(f"{' '.join(markers.pieces(markers.elastic(header), SPACE))} {self._constrained or self._free}")
        rest, closed = self._lark.rule(either(ways)), self._up_to(self._free, markers.exact(form.closing))

        def block(then: str) -> str:
            return either([f"{closed} {then}", *[self._free] * self._is_free])

        if form.preamble and self._constrained is None:
            rest = self._lark.rule(f"{markers.expression(form.preamble)} {block(rest)} | {rest}")
        return block(rest) if self._turn.is_reasoning else f"{markers.expression(form.opening)} {block(rest)} | {rest}"

    def _answer(self, *beginnings: str) -> str:
        """Return the rule for the text and the calls. Free text cannot start with one of `beginnings`."""
        if not self._is_free:
            ways = [self.calls.at_once()] if self.calls else []
            return self._lark.rule(either(ways if self._must_call else [*ways, str(self._constrained)]))
        assert self.calls is not None
        form = self._turn.tool_format
        if form.at_start:
            bare, heads = self.calls.bare()
            ways, beginnings = bare, (*beginnings, *heads)
        free = self._lark.terminal(" & ~".join([ANY_TEXT, *beginnings]))
        if not form.at_start:
            openings = [(syntax, self._markers.exact(syntax.opening.strip())) for syntax in form.syntaxes]
            ways = [f"{self._up_to(free, begun)} {self.calls.after(syntax, begun)}" for syntax, begun in openings]
        if (prefix := self._markers.marked(form.optional_prefix)) in self._markers.tokens:
            before = f"/{SPACE}/" if form.at_start else free
            ways.append(f"{before} <[{self._markers.tokens[prefix]}]> {self.calls.at_once(has_prefix=False)}")
        return self._lark.rule(either([*ways, free]))

    def _up_to(self, free: str, end: Atoms) -> str:
        """Return the expression for the terminal `free` up to and including the first `end`."""
        first, *rest = self._markers.pieces(end, ANY_SPACE)
        begun = f"{free} {first}" if end[0] in self._markers.tokens else self._lark.rule(f"{free} {first}", "[lazy]")
        return " ".join([begun, *rest])
