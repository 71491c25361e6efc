"""The grammar of a reply's tool calls, in each syntax of a format."""

from qsample.bundle.reply_formats import ARGUMENTS, CallSyntax
from qsample.text import grammar_source
from qsample.text.lark import ANY_TEXT, SPACE, Lark, either, escaped
from qsample.text.markup import ANY_SPACE, MAY_SPACE, Atoms, Markers, lead_of, single_spaced, until
from qsample.text.notations import notation_of
from qsample.text.notations.plain import Json, Kinds
from qsample.text.schema.branches import Schema
from qsample.text.schema.rules import Rules
from qsample.text.tools import outline_of
from qsample.text.turn import Turn, first_call

TOOLS = "tools"


class Calls:
    def __init__(self, turn: Turn, lark: Lark, markers: Markers) -> None:
        assert turn.tools is not None
        self._form, self._tools, self._lark, self._markers = turn.tool_format, turn.tools, lark, markers
        self._arguments: dict[tuple[str, ...], str] = {}
        self.kinds: dict[str, Kinds] = {}  # by the tool's name

    def at_once(self, has_prefix: bool = True) -> str:
        """Return the expression for calls that nothing but white space precedes."""
        prefix = self._markers.exact(self._form.optional_prefix)
        ways = []
        for syntax in self._form.syntaxes:
            opening = self._markers.exact(syntax.opening.strip())
            if self._form.at_start:  # one opening may begin another, and llguidance follows only the longer
                opening = lead_of(first_call(syntax, self._markers))
            ways.append(self._lark.rule(f"{self._written((MAY_SPACE, *opening))} {self.after(syntax, opening)}"))
        if has_prefix and len(prefix) == 1 and prefix[0] in self._markers.tokens:
            return self._lark.rule(f"({self._written((MAY_SPACE, *prefix))})? {either(ways)}")
        return self._lark.rule(either(ways))

    def after(self, syntax: CallSyntax, begun: Atoms) -> str:
        """Return the expression for the calls in this syntax, once their first atoms have been written."""
        atoms = first_call(syntax, self._markers)
        lead = lead_of(atoms)
        calls = f"{self._written(lead[len(begun) :])} {self._any_tool(syntax, atoms[len(lead) :])} {self._rest(syntax)}"
        if syntax is self._form and self._form.may_be_empty and not self._tools.is_required:
            empty = self._markers.elastic(syntax.before + syntax.after, syntax.opening)
            calls += f" | {self._written(empty[len(begun) :])}" * (empty[: len(begun)] == begun)
        return self._lark.rule(calls)

    def bare(self) -> tuple[list[str], list[str]]:
        """Return the expressions for calls that are text until they name a tool, and how free text cannot begin.

        Up to its arguments a call is one terminal, since llguidance would take a shorter one for part of the text.
        """
        ways, beginnings, names = [], [], f"(?:{'|'.join(map(escaped, self._tools.schemas))})"
        for syntax in self._form.syntaxes:
            atoms = first_call(syntax, self._markers)
            head = until(atoms, ARGUMENTS)
            if head and head[0] not in self._markers.tokens:
                beginnings.append(f"({self._markers.pieces((MAY_SPACE, *head), ANY_SPACE, names)[0]} {ANY_TEXT})")
            for name in self._tools.schemas:
                begun = " ".join(self._markers.pieces((MAY_SPACE, *head), ANY_SPACE, escaped(name)))
                ways.append(f"{begun} {self._of_tool(syntax, atoms[len(head) :], name)} {self._rest(syntax)}")
        return ways, beginnings

    def check_each(self) -> None:
        """Try each tool alone, to name the one at fault."""
        for (name, *_), rule in self._arguments.items():
            grammar_source.try_source(TOOLS, self._lark.source(rule, is_trial=True), _schema_of(name))

    def _rest(self, syntax: CallSyntax) -> str:
        """Return the rule for all that may follow the first call."""
        more = ""
        if self._tools.is_parallel and syntax.between is not None:
            atoms = self._markers.elastic(syntax.between + syntax.call)
            lead = lead_of(atoms)
            more = f"({self._written((MAY_SPACE, *lead))} {self._any_tool(syntax, atoms[len(lead) :])})*"
        return self._lark.rule(f"{more} {self._written((MAY_SPACE, *self._markers.elastic(syntax.after + ' ')))}")

    def _any_tool(self, syntax: CallSyntax, atoms: Atoms) -> str:
        return self._lark.rule(either(self._of_tool(syntax, atoms, name) for name in self._tools.schemas))

    def _of_tool(self, syntax: CallSyntax, atoms: Atoms, name: str) -> str:
        at = atoms.index(ARGUMENTS)
        before, after = (
            " ".join(self._markers.pieces(each, SPACE, escaped(name))) for each in (atoms[:at], atoms[at + 1 :])
        )
        closing, after = ("", after) if syntax.notation == "json" else (after, "")  # only JSON has brackets of its own
        if (key := (name, syntax.notation, syntax.quote, closing)) not in self._arguments:
            self._arguments[key] = self._compiled(name, notation_of(syntax, self._markers), closing)
        return f"{before} {self._arguments[key]} {after}"

    def _compiled(self, name: str, notation: Json, closing: str) -> str:
        given, is_strict = self._tools.schemas[name], name in self._tools.strict
        reason = ""
        for schema in [given] if is_strict else [given, outline_of(given), {}]:
            try:
                rules = Rules(Schema(schema, is_strict), self._lark, notation)
                rule, reason = notation.arguments(rules, closing), "no value fits"
                if rule is not None:
                    self.kinds[name] = notation.kinds(rules) or self.kinds.get(name, {})
                    return rule
            except grammar_source.SCHEMA_ERRORS as error:
                reason = grammar_source.reason_of(error)
        raise grammar_source.invalid(TOOLS, reason, _schema_of(name))

    def _written(self, atoms: Atoms) -> str:
        return " ".join(self._markers.pieces(single_spaced(atoms), SPACE))


def _schema_of(name: str) -> str:
    return f"the schema of the tool {name}"
