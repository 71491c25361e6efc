"""Translate GBNF, the grammar notation of llama.cpp, into Lark that matches the same texts.

The parser is that of llguidance's converter. The Lark is written here, because the converter of llguidance 1.9 turns
every rule that it can into a terminal. Its lexer is greedy and never backs up, so `word "s"` could never end, and
`"a" "b" | "abc" "d"` would lose texts. It also misreads some escapes and classes, and merges names that differ in case.
"""

import re
from graphlib import CycleError, TopologicalSorter

from llguidance import gbnf_to_lark as syntax
from llguidance.gbnf_to_lark import ASTNode, GbnfToLarkError, Position

from qsample.text.grammar_source import NO_TOKENS

_CHARACTER = r'\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[-"\\\[\]nrt])|[^\\]'
_LITERAL = re.compile(rf'"((?:(?!")(?:{_CHARACTER}))*)')
_CLASS = re.compile(rf"\[(\^?)((?:(?!\])(?:{_CHARACTER}))*)")
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?")
_BEFORE_BAR = re.compile(r"(?:\s|#.*\n)*(?=\|)")
_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}


def to_lark(text: str) -> str:
    """Return Lark that has each rule on the line where `text` starts it. A mistake in `text` is a ValueError."""
    parser = _Parser()
    try:
        rules = parser.parse(text)
        for name in (name for name in parser.mentions if name not in rules):
            raise GbnfToLarkError(parser.mentions[name], f"the rule {name} is not defined")
    except GbnfToLarkError as error:
        raise ValueError(f"line {_line(error.pos)}: {str(error).removesuffix(f' at {error.pos}')}") from None
    if "root" not in rules:
        raise ValueError("it has no rule named root, which is where GBNF starts")
    # The greedy lexer loses nothing if there is only one terminal, which is fast, or if each is a single character.
    prefix = "rule" if _is_recursive(rules) else "TERMINAL"
    names = {name: f"{prefix}{index}" for index, name in enumerate(rules)}
    lines = [""] * (text.count("\n") + 1)
    for name, rule in rules.items():
        lines[parser.lines[name] - 1] = f"{names[name]}: {_expression(rule.alternatives, names)}"
    return "\n".join([*lines, f"start: {names['root']}"])


class _Parser(syntax.GrammarParser):
    """Reads characters and repetitions as llama.cpp does, and keeps the places that errors refer to."""

    def __init__(self) -> None:
        super().__init__()
        self.mentions: dict[str, Position] = {}
        self.lines: dict[str, int] = {}

    def _parse_rule(self, pos: Position) -> tuple[syntax.RuleNode, Position]:
        rule, end = super()._parse_rule(pos)
        self.lines[rule.name] = _line(pos)
        return rule, end

    def _parse_name(self, pos: Position) -> tuple[str, Position]:  # type: ignore[override]
        if not self._is_word_char(pos.current()):
            is_token = pos.text.startswith(("<", "!<"), pos.pos)
            raise GbnfToLarkError(pos, NO_TOKENS if is_token else f"unexpected {pos.peek(20).splitlines()[0]!r}")
        name, end = super()._parse_name(pos)
        self.mentions.setdefault(name, pos)
        return name, end

    def _parse_literal(self, pos: Position) -> tuple[ASTNode, Position]:
        found, end = _enclosed(_LITERAL, pos, '"')
        return syntax.SequenceNode([syntax.RegexNode(_escaped(each)) for each in re.findall(_CHARACTER, found[1])]), end

    def _parse_char_class(self, pos: Position) -> tuple[ASTNode, Position]:
        found, end = _enclosed(_CLASS, pos, "]")
        ranges = "".join(f"{_escaped(low)}-{_escaped(high or low)}" for low, high in _RANGE.findall(found[2]))
        return syntax.RegexNode(f"[{found[1]}{ranges}]"), end

    def _parse_repetition(self, pos: Position, nodes: list[ASTNode]) -> Position:
        while (end := super()._parse_repetition(pos, nodes)) is not pos:  # they stack, as in "a"{2}?
            pos = self._skip_space(end, allow_newlines=False)
        return pos

    def _skip_space(self, pos: Position, allow_newlines: bool) -> Position:
        continued = _BEFORE_BAR.match(pos.text, pos.pos)  # XGrammar, and so TensorRT-LLM, lets a line start with |
        return Position(pos.text, continued.end()) if continued else super()._skip_space(pos, allow_newlines)


def _line(pos: Position) -> int:
    return pos.text.count("\n", 0, pos.pos) + 1


def _enclosed(pattern: re.Pattern[str], pos: Position, closing: str) -> tuple[re.Match[str], Position]:
    """Match a literal or a class, and return the position after its `closing` mark as well."""
    found = pattern.match(pos.text, pos.pos)
    assert found
    end = Position(pos.text, found.end())
    if end.current() == "\\":
        raise GbnfToLarkError(end, f"{end.peek(2).strip()} does not start a valid escape")
    if end.current() != closing:
        raise GbnfToLarkError(pos, f"a closing {closing} is missing")
    return found, end.advance()


def _escaped(character: str) -> str:
    """Write one of GBNF's characters or escapes for a regular expression."""
    code = int(character[2:], 16) if len(character) > 2 else ord(_ESCAPES.get(character, character[-1]))
    return f"\\x{{{code:x}}}"


def _is_recursive(rules: dict[str, syntax.RuleNode]) -> bool:
    def used(node: ASTNode) -> list[str]:
        is_name = isinstance(node, syntax.RuleRefNode)
        return [str(node)] if is_name else [name for child in node.children() for name in used(child)]

    try:
        TopologicalSorter({name: used(rule) for name, rule in rules.items()}).prepare()
    except CycleError:
        return True
    return False


def _expression(node: ASTNode, names: dict[str, str]) -> str:
    if isinstance(node, syntax.RuleRefNode):
        return names[node.name]
    if isinstance(node, syntax.RegexNode):
        return "/(?s:.)/" if node.rx == "." else str(node)
    parts = [_expression(child, names) for child in node.children()]
    if isinstance(node, syntax.RepetitionNode):
        least, most = node.min_times, node.max_times
        return '""' if least == most == 0 else f"({parts[0]}){{{least},{'' if most is None else most}}}"
    if isinstance(node, syntax.AlternativeNode) and len(parts) > 1:
        return f"({' | '.join(parts)})"
    return " ".join(parts) or '""'
