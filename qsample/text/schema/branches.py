"""Resolve a schema's references and combinations, so that what is left has only keywords about one type of value."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

KINDS = {"null": type(None), "boolean": bool, "integer": int, "number": float, "string": str}
KINDS |= {"array": list, "object": dict}
MAX_BRANCHES = 4096
_ENDLESS = 1 << 30  # no output has this many of anything
_DEEPEST_PROOF = 3  # how far into two objects to look for what tells them apart
_UNENFORCED = {"not", "if", "contains", "uniqueItems", "propertyNames", "$dynamicRef", "$recursiveRef"}
_UNENFORCED |= {"dependentRequired", "dependentSchemas", "dependencies", "unevaluatedItems", "unevaluatedProperties"}
_ONLY_A_REFERENCE = {"$ref", "title", "description", "default", "examples"}
_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_ABOUT_ONE_TYPE = {*_NUMBERS, *_COUNTS, "pattern", "format", "items", "prefixItems", "required", "properties"}
_ABOUT_ONE_TYPE |= {"patternProperties", "additionalProperties"}
_VALUE_TYPES: dict[str, Any] = dict.fromkeys(_NUMBERS + _COUNTS, int | float)
_VALUE_TYPES |= dict.fromkeys(("allOf", "anyOf", "oneOf", "enum", "required", "prefixItems"), list)
_VALUE_TYPES |= dict.fromkeys(("$ref", "pattern", "format"), str) | {"properties": dict, "patternProperties": dict}


class Part(NamedTuple):
    """A schema, with what resolves the references in it."""

    schema: Any
    resolver: Any

    def inner(self, schema: Any) -> "Part":
        if isinstance(schema, dict) and isinstance(schema.get("$id"), str) and not schema["$id"].startswith("#"):
            from referencing.jsonschema import DRAFT202012

            return Part(schema, self.resolver.in_subresource(DRAFT202012.create_resource(schema)))
        return Part(schema, self.resolver)


Node = tuple[Part, ...]  # a value must fit them all


class Branch(NamedTuple):
    """One way to fit a node: parts with only well-formed keywords, none of which refers to or combines others."""

    parts: Node
    kinds: frozenset[str]  # "number" comes with "integer"
    values: list[Any] | None  # all that `enum` and `const` allow, or None if there is neither

    def each(self, keyword: str) -> list[Any]:
        return [part.schema[keyword] for part in self.parts if keyword in part.schema]

    def counts(self, least: str, most: str) -> tuple[int, int | None]:
        return int(max([0, *self.each(least)])), min(
            (int(each) for each in self.each(most) if each < _ENDLESS), default=None
        )

    @property
    def is_unconstrained(self) -> bool:
        return len(self.kinds) == len(KINDS) and self.values is None and not any(map(self.each, _ABOUT_ONE_TYPE))

    @property
    def required(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.each("required"))))


class Schema:
    def __init__(self, schema: Any, is_strict: bool) -> None:
        """Unless it `is_strict`, whatever is malformed or cannot be enforced is left out."""
        from referencing import Registry, Resource
        from referencing.jsonschema import DRAFT202012

        self._is_strict = is_strict
        has_dialect = isinstance(schema, dict) and isinstance(schema.get("$schema"), str)
        resource = Resource.from_contents(schema, DRAFT202012) if has_dialect else DRAFT202012.create_resource(schema)
        self.root: Node = (Part(schema, Registry().resolver()),)
        with self.if_possible():
            self.root = (Part(schema, Registry().resolver_with_root(resource)),)

    @contextmanager
    def if_possible(self) -> Iterator[None]:
        """Enforce a keyword within this block. If that fails, only a strict schema is refused."""
        try:
            yield
        except (ValueError, TypeError, AttributeError, ArithmeticError):
            if self._is_strict:
                raise

    def target(self, part: Part) -> Part:
        """Return the schema that a part refers to, if it does nothing else, so that all such parts share one rule."""
        if isinstance(part.schema, dict) and "$ref" in part.schema and part.schema.keys() <= _ONLY_A_REFERENCE:
            with suppress(ValueError, TypeError, AttributeError):  # `branches` will meet it again
                return _resolved(part, part.schema["$ref"])
        return part

    def branches(self, node: Node, depth: int = 0) -> list[Branch]:
        found = [Branch((), frozenset(KINDS), None)]
        for part in node:
            found = self._narrowed(found, part, (), depth)
        return found

    def _narrowed(self, found: list[Branch], part: Part, path: tuple[int, ...], depth: int) -> list[Branch]:
        """Return the ways to fit both one of `found` and `part`. `path` identifies the schemas that led to it."""
        if part.schema is False:
            return []
        own, path = self._keywords(part.schema, path), (*path, id(part.schema))
        found = [both for branch in found if (both := _with(branch, Part(own, part.resolver)))]
        if "$ref" in own:
            with self.if_possible():
                found = self._narrowed(found, _resolved(part, own["$ref"]), path, depth)
        for each in own.get("allOf", ()):
            found = self._narrowed(found, part.inner(each), path, depth)
        for keyword in (name for name in ("anyOf", "oneOf") if name in own):
            choices = [self._narrowed(found, part.inner(each), path, depth) for each in own[keyword]]
            with self.if_possible():
                if sum(map(len, choices)) > MAX_BRANCHES:
                    raise ValueError("it is too complex. Simplify it.")
                found = list(itertools.chain(*choices))
                if keyword == "oneOf" and self._is_strict and not depth:
                    self._check_apart(choices)
        return found

    def _keywords(self, schema: Any, path: tuple[int, ...]) -> dict[str, Any]:
        own = {}
        with self.if_possible():
            if schema is not True and not isinstance(schema, dict):
                raise ValueError(f"{schema!r:.40} is not a schema")
            if id(schema) in path:
                raise ValueError("a $ref leads back to itself")
            for keyword, value in ({} if schema is True else schema).items():
                with self.if_possible():
                    _check_keyword(keyword, value)
                    own[keyword] = value
        return own

    def _check_apart(self, choices: list[list[Branch]]) -> None:
        for ones, others in itertools.combinations(choices, 2):
            if not all(self._are_apart(one, other, 1) for one in ones for other in others):
                raise ValueError(
                    "oneOf can be enforced only if its branches differ in type or in a const. Use anyOf instead."
                )

    def _are_apart(self, one: Branch, other: Branch, depth: int) -> bool:
        """Whether it is certain that no value fits both."""
        both = _merged(one, other)
        if both is None:
            return True
        if both.kinds != {"object"} or depth > _DEEPEST_PROOF:
            return False
        for key in both.required:
            ones, others = (self.branches(_stated(branch, key), depth) for branch in (one, other))
            if all(self._are_apart(first, second, depth + 1) for first in ones for second in others):
                return True
        return False


def kind_of(value: Any) -> str:
    is_whole = isinstance(value, float) and value.is_integer()
    return "integer" if is_whole else next(name for name, kind in KINDS.items() if type(value) is kind)


def _stated(branch: Branch, key: str) -> Node:
    """Return schemas that a key's value must fit. There may be more, by `patternProperties`."""
    closed = [part for part in branch.parts if "patternProperties" not in part.schema]
    return tuple(
        part.inner(part.schema.get("properties", {}).get(key, part.schema.get("additionalProperties", True)))
        for part in closed
    )


def _check_keyword(keyword: str, value: Any) -> None:
    if keyword in _UNENFORCED and (keyword, value) != ("uniqueItems", False):
        raise ValueError(f"{keyword} cannot be enforced")
    is_well_formed = isinstance(value, _VALUE_TYPES.get(keyword, object))
    if keyword == "required":
        is_well_formed = is_well_formed and all(isinstance(each, str) for each in value)
    elif keyword == "type":
        is_well_formed = all(each in [*KINDS] for each in (value if isinstance(value, list) else [value]))
    elif keyword in _COUNTS:
        is_well_formed = is_well_formed and 0 <= value < (math.inf if keyword.startswith("max") else _ENDLESS)
    elif keyword in _NUMBERS:
        is_well_formed = is_well_formed and math.isfinite(value) and (keyword, value) != ("multipleOf", 0)
    if not is_well_formed:
        raise ValueError(f"{keyword} cannot be {value!r:.40}")


def _resolved(part: Part, reference: str) -> Part:
    from referencing.exceptions import Unresolvable

    try:
        found = part.resolver.lookup(reference)
    except Unresolvable:
        raise ValueError(f"$ref must point inside the schema, got {reference!r:.60}") from None
    return Part(found.contents, found.resolver)


def _with(branch: Branch, part: Part) -> Branch | None:
    stated = part.schema.get("type", list(KINDS))
    kinds = frozenset([stated] if isinstance(stated, str) else stated)
    values = part.schema.get("enum")
    if "const" in part.schema:
        values = _common(values, [part.schema["const"]])
    return _merged(branch, Branch((part,), kinds | {"integer"} if "number" in kinds else kinds, values))


def _merged(one: Branch, other: Branch) -> Branch | None:
    kinds, values = one.kinds & other.kinds, _common(one.values, other.values)
    if values is not None:
        values = [value for value in values if kind_of(value) in kinds]
        kinds &= {kind_of(value) for value in values} | ({"number"} if float in map(type, values) else set())
    return Branch(one.parts + other.parts, kinds, values) if kinds else None


def _common(ones: list[Any] | None, others: list[Any] | None) -> list[Any] | None:
    if ones is None or others is None:
        return others if ones is None else ones
    known = set(map(_identity, others))
    return [value for value in ones if _identity(value) in known]


def _identity(value: Any) -> Any:
    """Return what is equal for two values only if JSON Schema finds them so: 1 is 1.0, and is not true."""
    if isinstance(value, dict):
        return frozenset((key, _identity(item)) for key, item in value.items())
    return tuple(map(_identity, value)) if isinstance(value, list) else (kind_of(value), value)
