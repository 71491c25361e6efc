"""The rule for an object whose keys may come in any order. A parameter of the rule remembers which have come."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from qsample.text.lark import Lark
from qsample.text.schema.branches import Branch, Node, Part, Schema
from qsample.text.schema.patterns import found_in, is_found
from qsample.text.schema.scalars import is_possible
from qsample.text.schema.texts import ANYTHING, AllOf, Text, Words

# Past this many keys that the schema does not list, the required ones must come, or a model might never find them.
MAX_EARLY_KEYS = 8
EARLY_KEYS_UNASKED = 2  # if the schema allows other keys only by not mentioning them, as pydantic's do
MAX_OVERLAPPING_PATTERNS = 4  # with more `patternProperties`, a key may match only one
_BITS = 64


class Members(NamedTuple):
    """How a notation writes an object: Lark expressions, and a function that gives one for a key with its value."""

    opening: str
    separator: str
    closing: str  # never empty, or llguidance 1.9 would not count the keys before it
    entry: Callable[[Text, Node], str | None]
    has_required_first: bool = False  # before any key that is not listed


def keys_of(schema: Schema, branch: Branch, lark: Lark) -> tuple[dict[str, Node], list[tuple[Text, Node]]]:
    """Return what the value of each listed key must fit, and the same for each set of other keys."""
    patterns, ignored = [], set()
    for pattern in dict.fromkeys(itertools.chain(*branch.each("patternProperties"))):
        ignored.add(pattern)
        with schema.if_possible():
            is_possible(found_in(pattern), lark)
            patterns.append(pattern)
            ignored.remove(pattern)

    def node(key: str | None, matched: tuple[str, ...]) -> Node:
        parts: list[Part] = []
        for part in branch.parts:
            listed, by_pattern = part.schema.get("properties", {}), part.schema.get("patternProperties", {})
            own = [listed[key]] if key in listed else []
            own += [by_pattern[each] for each in matched if each in by_pattern]
            other = True if ignored & by_pattern.keys() else part.schema.get("additionalProperties", True)
            parts += map(part.inner, own or [other])
        return tuple(parts)

    names = list(dict.fromkeys([*itertools.chain(*branch.each("properties")), *branch.required]))
    listed = {key: node(key, tuple(each for each in patterns if is_found(each, key))) for key in names}
    others: list[tuple[Text, Node]] = []
    for count in range((len(patterns) if len(patterns) <= MAX_OVERLAPPING_PATTERNS else 1) + 1):
        for matched in itertools.combinations(patterns, count):
            excluded = [found_in(each) for each in patterns if each not in matched] + [Words(tuple(names))] * bool(
                names
            )
            keys = AllOf((ANYTHING, *map(found_in, matched)), tuple(excluded)) if excluded or matched else ANYTHING
            if not patterns or is_possible(keys, lark):
                others.append((keys, node(None, matched)))
    return listed, others


def object_rule(schema: Schema, branch: Branch, lark: Lark, members: Members) -> str | None:
    listed, others = keys_of(schema, branch, lark)
    entries = {key: members.entry(Words((key,)), node) for key, node in listed.items()}
    required = [entry for key in branch.required if (entry := entries.pop(key))]
    if len(required) < len(branch.required):
        return None
    optional = [entry for entry in entries.values() if entry]
    unlisted = [entry for keys, node in others if (entry := members.entry(keys, node))]

    least, most = branch.counts("minProperties", "maxProperties")  # from here on, of the keys that are not required
    least, most = max(0, least - len(required)), None if most is None else most - len(required)
    if (most is not None and least > most) or (least > len(optional) and not unlisted):
        return None
    with schema.if_possible():
        if least > 1 and (unlisted or len(listed) > _BITS // 2):
            raise ValueError("minProperties cannot be enforced here, since a key could be written twice")

    memory = _Memory()
    counted = memory.field(max(least, most or 0)) if least or most is not None else None
    is_asked = any(map(branch.each, ("additionalProperties", "patternProperties")))
    most_early = 0 if members.has_required_first else MAX_EARLY_KEYS if is_asked else EARLY_KEYS_UNASKED
    early = memory.field(most_early) if required and unlisted else None
    queue = memory.field(len(required))  # counts the required keys that have no bit, which keep their order
    steps = [(entry, *memory.once()) for entry in required[: memory.room]]
    queued, has_required = required[len(steps) :], [memory.has_all(len(steps))] * bool(steps)
    steps += [(entry, f"incr({queue})", f"eq({queue}, {at})") for at, entry in enumerate(queued)]
    has_required += [f"eq({queue}, {len(queued)})"] * bool(queued)

    more, count = lark.reserve(), lark.reserve() if counted else None  # `count` counts a key, and goes on with `more`
    ways = [(f"{entry} {more}::{change}", [condition]) for entry, change, condition in steps]
    has_room = [f"lt({counted}, {most})"] if most is not None else []
    for entry in optional:
        change, condition = memory.once() if memory.room else ("_", "true")
        ways.append((f"{entry} {count or more}::{change}", [condition, *has_room]))
    may_wander = [f"or(lt({early}, {most_early}), {_all(has_required)})"] if early else []
    change = f"incr({early})" if early else "_"
    ways += [(f"{entry} {count or more}::{change}", may_wander + has_room) for entry in unlisted]
    if not ways:
        return lark.rule(f"{members.opening} {members.closing}")

    first = lark.reserve()
    separators = {first: "", more: members.separator}
    if count:  # llguidance 1.9 drops the count if this rule has no condition, and fails if it names `more` itself
        separators[copy := lark.reserve()] = members.separator
        lark.define(count, f"{copy}::incr({counted}) %if ge({counted}, 0)", "::_")
    closing = f"{members.closing} %if {_all(has_required + [f'ge({counted}, {least})'] * bool(least))}"
    for name, separator in separators.items():
        choices = [f"{separator} {way} %if {_all(conditions)}" for way, conditions in ways]
        lark.define(name, "\n  | ".join([*choices, closing]), "::_")
    return lark.rule(f"{members.opening} {first}::0x0")


class _Memory:
    """Hands out the bits of a rule's parameter."""

    def __init__(self) -> None:
        self.room = _BITS

    def field(self, largest: int) -> str:
        """Return the bits of a counter."""
        start, self.room = _BITS - self.room, self.room - max(1, largest.bit_length())
        return f"[{start}:{_BITS - self.room}]"

    def once(self) -> tuple[str, str]:
        """Return the change and the condition by which a thing may happen only once."""
        bit, self.room = _BITS - self.room, self.room - 1
        return f"set_bit({bit})", f"bit_clear({bit})"

    def has_all(self, count: int) -> str:
        """Return the condition that the last `count` things given to `once` have happened."""
        return f"is_ones([{_BITS - self.room - count}:{_BITS - self.room}])"


def _all(conditions: list[str]) -> str:
    return f"and({conditions[0]}, {_all(conditions[1:])})" if len(conditions) > 1 else "".join(conditions) or "true"
