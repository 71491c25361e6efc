"""Arguments as Qwen 3.5 writes them: each between tags, with a line break on either side, and a string unescaped.

There 5 and "5" look alike. So a text that can be read as another of the argument's types is never a string.
"""

import json
import re
from typing import Any

from qsample.text.lark import ANY_TEXT, SPACE, either, literal
from qsample.text.notations.plain import Kinds
from qsample.text.notations.python import PYTHONS_WORDS, Python
from qsample.text.notations.tokens import NUMBER
from qsample.text.schema.branches import Node
from qsample.text.schema.objects import Members, keys_of
from qsample.text.schema.patterns import found_in
from qsample.text.schema.quoting import RAW
from qsample.text.schema.rules import Rules
from qsample.text.schema.texts import ANYTHING, AllOf, Text, Words

_OPENING, _CLOSING = "<parameter=", "</parameter>"
_KEY = r"[^>\n]*"
_ENTRY = re.compile(rf"[ \t\r\n]*{_OPENING}({_KEY})>")
_END = re.compile(rf"[ \t\r\n]*{_CLOSING}")
_BLANK = r"[ \t\r\n]*"
_LOOKS = {"null": "null|None", "boolean": "[Tt]rue|[Ff]alse", "integer": "-?(?:0|[1-9][0-9]*)", "number": NUMBER}
_CONTAINERS = {"array": r"\[", "object": r"\{"}
_OTHER_KEYS = ">"  # in `Kinds`, since no key can be this
_ANY = "any"  # the kind of an argument that nothing constrains: it is a string only if it is nothing else


class Xml(Python):
    def arguments(self, rules: Rules, closing: str) -> str | None:
        lark, kinds = rules.lark, self.kinds(rules)

        def entry(keys: Text, node: Node) -> str | None:
            key = keys.words[0] if isinstance(keys, Words) else _OTHER_KEYS
            if isinstance(keys, Words) and not re.fullmatch(_KEY, key):
                return None
            name = RAW.terminal(lark, keys if key != _OTHER_KEYS else AllOf((keys, found_in(f"^{_KEY}$"))))
            tag = lark.terminal(f'/{SPACE}/ {literal(_OPENING)} {name} ">"')
            value = self._value(rules, node, _kinds_of(key, kinds))
            return value and lark.rule(f"{tag} {value}")

        return rules.objects(Members("", "", closing, entry))

    def kinds(self, rules: Rules) -> Kinds:
        layouts = [keys_of(rules.schema, branch, rules.lark) for branch in rules.object_branches()]
        kinds = {}
        for key in {key for listed, _ in layouts for key in listed} | {_OTHER_KEYS}:
            nodes = [[listed[key]] if key in listed else [node for _, node in others] for listed, others in layouts]
            branches = [branch for each in nodes for node in each for branch in rules.schema.branches(node)]
            is_any = bool(branches) and all(branch.is_unconstrained for branch in branches)
            kinds[key] = [_ANY] if is_any else sorted({kind for branch in branches for kind in branch.kinds})
        return kinds

    def write(self, arguments: Any) -> str:
        values = arguments.items() if isinstance(arguments, dict) else ()
        spelled = {key: value if isinstance(value, str) else self._written(value) for key, value in values}
        return "".join(f"{_OPENING}{key}>\n{value}\n{_CLOSING}\n" for key, value in spelled.items())

    def read(self, text: str, start: int, kinds: Kinds) -> tuple[str, int] | None:
        entries = []
        while tag := _ENTRY.match(text, start):
            if (found := self._read_value(text, tag.end(), _kinds_of(tag[1], kinds))) is None:
                return None
            entries.append(f"{literal(tag[1])}: {found[0]}")
            start = found[1]
        return f"{{{', '.join(entries)}}}", start

    def _value(self, rules: Rules, node: Node, kinds: list[str]) -> str | None:
        """Return the expression for a value and its closing tag."""
        lark, closing = rules.lark, literal(_CLOSING)
        strings, others = ([ANYTHING], []) if kinds == [_ANY] else rules.choices(node)
        # A string's terminal would go on past a number that is a rule, so beside one no string starts as a number does.
        looks = [f"(?:{_LOOKS[kind]}){_BLANK}" for kind in kinds if kind in _LOOKS]
        looks += [f"{_CONTAINERS[kind]}(?s:.*)" for kind in kinds if kind in _CONTAINERS]
        looks += ["[-0-9](?s:.*)"] * any(map(lark.is_inline_json, others))
        unlike = [f"~({ANY_TEXT} {closing} {ANY_TEXT})", *(f"~/{_BLANK}{each}/" for each in looks)]
        ways = []
        for text in strings:
            body = inner = RAW.terminal(lark, text)
            if text != ANYTHING:
                first, last = r"~/\n(?s:.*)/", r"~/(?s:.*)\n/"  # the reader takes one line break off each end
                with_first = rf'"\n" {inner} "\n" | "\n" ({inner} & {last})'
                body = rf'({with_first} | ({inner} & {first}) "\n" | {inner} & {first} & {last})'
            ways.append(lark.terminal(f"({' & '.join([body, *unlike])}) {closing}"))
        for each in others:
            ways.append((lark.terminal if each.isupper() else lark.rule)(f"/{SPACE}/ {each} /{SPACE}/ {closing}"))
        return either(ways) if ways else None

    def _read_value(self, text: str, start: int, kinds: list[str]) -> tuple[str, int] | None:
        if any(re.compile(_BLANK + _CONTAINERS[kind]).match(text, start) for kind in kinds if kind in _CONTAINERS):
            found = self.read_value(text, start)  # its strings may hold the closing tag
            closing = found and _END.match(text, found[1])
            return (found[0], closing.end()) if found and closing else None
        if (end := text.find(_CLOSING, start)) < 0:
            return None
        written, after = text[start:end], end + len(_CLOSING)
        if kinds == [_ANY] and (value := _if_json(written)):
            return value, after
        looks = (_LOOKS[kind] for kind in (("null", "boolean") if kinds == [_ANY] else kinds) if kind in _LOOKS)
        if any(re.fullmatch(f"{_BLANK}(?:{look}){_BLANK}", written) for look in looks):
            return PYTHONS_WORDS.get(word := written.strip(), word), after
        return literal(written.removeprefix("\n").removesuffix("\n")), after


def _kinds_of(key: str, kinds: Kinds) -> list[str]:
    return kinds.get(key, kinds.get(_OTHER_KEYS, ["string"]))


def _if_json(text: str) -> str | None:
    """Return the JSON that a text is, unless it is a string's or has a number that is not finite."""
    try:
        value = json.loads(text)
        return None if isinstance(value, str) else json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return None
