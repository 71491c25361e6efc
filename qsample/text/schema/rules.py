"""Write the Lark rules for a schema's values, in any notation."""

from typing import TYPE_CHECKING, Any, NamedTuple

from qsample.text.lark import NOTHING, Lark, either
from qsample.text.schema.branches import Branch, Node, Part, Schema
from qsample.text.schema.objects import Members, object_rule
from qsample.text.schema.scalars import numbers_of, strings_of
from qsample.text.schema.texts import Text

if TYPE_CHECKING:
    from qsample.text.notations.plain import Json


class Choices(NamedTuple):
    """The values that fit a node. The strings are not yet spelled, since a notation may write them in several ways."""

    strings: list[Text]
    others: list[str]  # terminals and rules


class Rules:
    def __init__(self, schema: Schema, lark: Lark, notation: "Json") -> None:
        self.schema, self.lark, self._notation = schema, lark, notation
        self._values: dict[
            frozenset[int], tuple[Node, str | None]
        ] = {}  # the node is kept, so that its ids stay its own

    def value(self, node: Node) -> str | None:
        """Return the rule for the values that fit, or None if none does."""
        node = tuple(
            {id(part.schema): part for part in map(self.schema.target, node) if part.schema not in (True, {})}.values()
        )
        key = frozenset(id(part.schema) for part in node)
        if key not in self._values:
            name = self.lark.reserve()
            self._values[key] = node, name
            strings, others = self.choices(node)
            found = [self._notation.string(self.lark, text) for text in strings] + others
            self.lark.define(name, " | ".join(found) or self.lark.terminal(NOTHING))
            self._values[key] = node, name if found else None
        return self._values[key][1]

    def choices(self, node: Node) -> Choices:
        strings: list[Text | None] = []
        others: list[str | None] = []
        for branch in self.schema.branches(node):
            if "string" in branch.kinds:
                strings.append(strings_of(self.schema, branch, self.lark))
            if branch.kinds & {"integer", "number"}:
                others += numbers_of(self.schema, branch, self.lark)
            for word, kind in ((None, "null"), (True, "boolean"), (False, "boolean")):
                if kind in branch.kinds and (branch.values is None or any(each is word for each in branch.values)):
                    others.append(self._notation.word(self.lark, word))
            others += map(self._array, self.containers(branch, "array"))
            others += (self._object(each, self._notation.members(self)) for each in self.containers(branch, "object"))
        return Choices(list(dict.fromkeys(filter(None, strings))), list(dict.fromkeys(filter(None, others))))

    def objects(self, members: Members) -> str | None:
        """Return the rule for the objects that fit the whole schema, written in a way of their own."""
        found = [rule for branch in self.object_branches() if (rule := self._object(branch, members))]
        return self.lark.rule(either(found)) if found else None

    def object_branches(self) -> list[Branch]:
        return [each for branch in self.schema.branches(self.schema.root) for each in self.containers(branch, "object")]

    def containers(self, branch: Branch, kind: str) -> list[Branch]:
        """Return the branch if it allows arrays or objects. If it has constants, return a branch for each of them."""
        if kind not in branch.kinds or branch.values is None:
            return [branch] * (kind in branch.kinds)
        constants = [each for each in branch.values if isinstance(each, list if kind == "array" else dict)]
        return [branch._replace(parts=(*branch.parts, Part(_only(each), None))) for each in constants]

    def _object(self, branch: Branch, members: Members) -> str | None:
        return object_rule(self.schema, branch, self.lark, members)

    def _array(self, branch: Branch) -> str | None:
        least, most = branch.counts("minItems", "maxItems")
        layouts = [(part, *_items(part.schema)) for part in branch.parts]
        leading = max((len(first) for _, first, _ in layouts), default=0)
        items = []  # the rule of each leading item, and then one for all the rest
        for at in range(leading + 1 if most is None else min(leading + 1, most)):
            item = self.value(
                tuple(part.inner(first[at] if at < len(first) else rest) for part, first, rest in layouts)
            )
            if item is None:
                most = at
                break
            items.append(item)
        if most is not None and least > most:
            return None
        opening, comma, closing = self._notation.punctuation(self.lark, "[,]")
        body = ""
        for at, item in reversed(list(enumerate(items))):
            if at == leading and most != at + 1:
                body = f"({comma} {item}){{{max(0, least - at - 1)},{'' if most is None else most - at - 1}}}"
            body = self.lark.rule(f"{comma if at else ''} {item} {body}") + "?" * (at >= least)
        return self.lark.rule(f"{opening} {body} {closing}")


def _items(schema: dict[str, Any]) -> tuple[list[Any], Any]:
    """Return the schemas of an array's first items, and the schema of the rest."""
    if isinstance(schema.get("items"), list):  # before draft 2020-12
        return schema["items"], schema.get("additionalItems", True)
    return schema.get("prefixItems", []), schema.get("items", True)


def _only(constant: Any) -> dict[str, Any]:
    if isinstance(constant, list):
        return {"prefixItems": [{"const": each} for each in constant], "items": False, "minItems": len(constant)}
    properties = {key: {"const": each} for key, each in constant.items()}
    return {"properties": properties, "required": list(constant), "additionalProperties": False}
