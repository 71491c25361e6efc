"""Gemma's tool arguments: JSON with bare keys in order, no spaces, and each string unescaped between two `quote`s.

llguidance has no option for that, so a schema's structure is written here, and only its scalars are left to it.
"""

import json
import re
from typing import Any

from qsample.text.lark import ANY_TEXT, Lark, json_value, literal

_BARE = r'[^\s\[\]{},:"<]+'
_KEY = re.compile(rf"(?<=[{{,])({_BARE}):")
_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
}
_NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_BY_TYPE = {"minLength", "maxLength", "pattern", "items", "prefixItems", "minItems", "maxItems", *_NUMERIC}
_BY_TYPE |= {"properties", "required", "additionalProperties"}
_WHOLE = {"$ref", "anyOf", "allOf", "enum", "const"}  # each says all that a value may be
_UNENFORCED = {"oneOf", "not", "if", "contains", "uniqueItems", "patternProperties", "propertyNames", "$dynamicRef"}
_UNENFORCED |= {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"}
_UNENFORCED |= {"unevaluatedItems", "unevaluatedProperties", "additionalItems"}


def write(value: Any, quote: str) -> str:
    if isinstance(value, str):
        return quote + value + quote
    if isinstance(value, list):
        return f"[{','.join(write(item, quote) for item in value)}]"
    if isinstance(value, dict):
        return f"{{{','.join(_key(key, quote) + write(value[key], quote) for key in _in_order(value))}}}"
    return json.dumps(value)


def as_json(text: str, quote: str) -> str:
    """Convert quoted arguments to JSON. The result is valid only if `text` is a whole value."""
    parts = text.split(quote)
    if len(parts) % 2 == 0:
        return ""
    return "".join(literal(part) if at % 2 else _KEY.sub(_quoted_key, part) for at, part in enumerate(parts))


def _quoted_key(found: re.Match[str]) -> str:
    return f"{literal(found[1])}:"


def _key(key: str, quote: str) -> str:
    return f"{key if re.fullmatch(_BARE, key) else quote + key + quote}:"


def _in_order(keys: Any) -> list[str]:
    return sorted(keys, key=str.lower)  # as Jinja's dictsort, which wrote the calls that the model learnt from


class Rules:
    """Writes the Lark rules for one schema. A keyword that cannot be enforced raises ValueError."""

    def __init__(self, lark: Lark, root: Any, quote: str) -> None:
        self._lark, self._root, self._quote = lark, root, quote
        self._named: dict[str, str] = {}

    def value(self, schema: Any) -> str:
        schema = {} if schema is True else schema
        if not isinstance(schema, dict):
            raise ValueError(f"{schema!r:.40} is not a schema that a value can fit")
        keywords = schema.keys() & (_WHOLE | _BY_TYPE)
        for keyword in sorted(_UNENFORCED & schema.keys()):
            if schema[keyword] is not False or keyword != "uniqueItems":
                raise ValueError(f"{keyword} cannot be enforced in this model's format")
        if whole := keywords & _WHOLE:
            if len(keywords) > 1:
                raise ValueError(f"{min(whole)} cannot be enforced beside other keywords in this model's format")
            return self._whole(min(whole), schema)
        if not keywords and "type" not in schema:
            return self._once("any", {"type": list(_TYPES)})
        return self._lark.rule(" | ".join(self._typed(kind, schema) for kind in _types_of(schema)))

    def _whole(self, keyword: str, schema: dict[str, Any]) -> str:
        given = schema[keyword]
        if keyword in ("enum", "const"):
            kinds = [kind for name in _types_of(schema) for kind in _TYPES[name]]
            values = [value for value in (given if keyword == "enum" else [given]) if type(value) in kinds]
            return self._lark.rule(" | ".join(map(self._constant, values or _none_fits())))
        stated = {"type": schema["type"]} if "type" in schema else {}
        if keyword == "$ref":
            return self._once(f"{given} {stated}", _narrowed(self._resolve(given), stated))
        if keyword == "allOf" and len(given) != 1:
            raise ValueError("allOf of several schemas cannot be enforced in this model's format")
        return self._lark.rule(" | ".join(self.value(_narrowed(each, stated)) for each in given or _none_fits()))

    def _once(self, name: str, schema: Any) -> str:
        """Return the one rule with this name, so that a schema can refer to itself."""
        if name not in self._named:
            self._named[name] = self._lark.rule()
            self._lark.define(self._named[name], self.value(schema))
        return self._named[name]

    def _resolve(self, reference: str) -> Any:
        start, *steps = reference.split("/")
        if start != "#":
            raise ValueError(f"$ref must point inside the schema, got {reference!r:.60}")
        found = self._root
        for step in steps:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        return found

    def _constant(self, value: Any) -> str:
        """Return the expression for a constant, whose text stays text even where it spells a special token."""
        if self._quote in json.dumps(value, ensure_ascii=False).replace('\\"', '"'):
            raise ValueError(f"a constant holds {self._quote}, which would end its string")
        return self._spelled(write(value, self._quote))

    def _spelled(self, text: str) -> str:
        quote = self._lark.sequence(self._quote)
        return f" {quote} ".join(literal(part) if part else "" for part in text.split(self._quote))

    def _typed(self, kind: str, schema: dict[str, Any]) -> str:
        if kind == "string":
            return self._string(schema)
        if kind == "array":
            return self._array(schema)
        if kind == "object":
            return self._object(schema)
        return json_value({"type": kind} | {keyword: schema[keyword] for keyword in _NUMERIC & schema.keys()})

    def _string(self, schema: dict[str, Any]) -> str:
        from llguidance import regex_to_lark

        least, most = _bounds(schema, "minLength", "maxLength")
        conditions = [f"/(?s:.{{{least},{'' if most is None else most}}})/"]
        if "pattern" in schema:
            conditions.append(f"/{regex_to_lark(_as_whole_match(schema['pattern']), 'dw')}/")
        quote = self._lark.sequence(self._quote)
        if self._lark.starts_with_token(self._quote):
            return f"{quote} {self._lark.terminal(' & '.join(conditions))} {quote}"
        conditions.append(f"~({ANY_TEXT} {quote} {ANY_TEXT})")
        return self._lark.terminal(f"{quote} ({' & '.join(conditions)}) {quote}")

    def _array(self, schema: dict[str, Any]) -> str:
        """Return the expression for an array. The model must write all of its `prefixItems`."""
        least, most = _bounds(schema, "minItems", "maxItems")
        leading, other = [self.value(each) for each in schema.get("prefixItems", [])[:most]], schema.get("items", True)
        if other is False:
            most = len(leading)
        if most is not None and least > most:
            _none_fits()
        body = ' "," '.join(leading)
        if most != len(leading):
            item, written = self.value(other), len(leading) or 1
            more = f"{{{max(0, least - written)},{'' if most is None else most - written}}}"
            body = f"{body or item} " + ("" if most == written else f'("," {item}){more}')
            body = body if least or leading else f"({body})?"
        return f'"[" {body} "]"'

    def _object(self, schema: dict[str, Any]) -> str:
        """Return the expression for an object. Additional properties are allowed only if it lists none."""
        required, other = schema.get("required", []), schema.get("additionalProperties", True)
        properties = dict.fromkeys(required, other) | schema.get("properties", {})
        if not properties and other is not False:
            bare = self._lark.terminal(r"/[\w.-]+/")
            entry = self._lark.rule(f'{bare} ":" {self.value(other)}')
            return f'"{{" ({entry} ("," {entry})*)? "}}"'
        rest, firsts = "", [""]  # what may follow an entry; and the ways to begin
        for key in reversed(_in_order(properties)):
            entry = self._lark.rule(f"{self._spelled(_key(key, self._quote))} {self.value(properties[key])}")
            firsts = [f"{entry} {rest}", *([] if key in required else firsts)]
            rest = self._lark.rule(f'("," {entry}){"" if key in required else "?"} {rest}')
        return self._lark.rule(" | ".join(f'"{{" {first} "}}"' for first in firsts))


def _types_of(schema: dict[str, Any]) -> list[str]:
    given = schema.get("type", list(_TYPES))
    names = [given] if isinstance(given, str) else list(given)
    for name in names or _none_fits():
        if name not in _TYPES:
            raise ValueError(f"{name!r:.40} is not a type")
    return names


def _narrowed(schema: Any, stated: dict[str, Any]) -> Any:
    if not stated or not isinstance(schema, dict):
        return schema
    return schema | {"type": [name for name in _types_of(schema) if name in _types_of(stated)]}


def _bounds(schema: dict[str, Any], least: str, most: str) -> tuple[int, int | None]:
    return int(schema.get(least, 0)), int(schema[most]) if most in schema else None


def _as_whole_match(pattern: str) -> str:
    """Turn a JSON Schema pattern, which may match anywhere, into a whole match. One with `|` becomes stricter."""
    starts, ends = pattern.startswith("^"), bool(re.search(r"(?<!\\)\$\Z", pattern))
    inner = f"({pattern[starts : len(pattern) - ends]})"
    return inner if "|" in pattern else "(?s:.*)" * (not starts) + inner + "(?s:.*)" * (not ends)


def _none_fits() -> list[Any]:
    raise ValueError("no value fits")
