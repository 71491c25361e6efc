"""Random JSON schemas, values that often fit them, and random spellings of those values."""

import json
from decimal import Decimal

CHARACTERS = "abZ09 -/\\\"'\n\t\x00\x7féß\u2028€😀𝒳"
KEYS = ["a", "b", "ab", "x1", "é", "a b", "😀", 'q"', "x_y", "c/d"]
PATTERNS = ["^[a-z]+$", "é", r"^\d{1,2}$", "^(a|😀)+$", "[^a]$", r"^\w*$", "^a|b$", '^[/"\\\\]', "^.{2}$", "[😀-🙏€]"]
NUMBERS = [
    0,
    1,
    -1,
    2,
    7,
    10,
    99,
    100,
    -250,
    12345678901234567890,
    0.5,
    -0.5,
    0.25,
    1.5,
    99.9,
    1e-5,
    -2.5e-7,
    1.25e20,
    1e300,
]
_SHORT = {'"': '"', "\\": "\\", "/": "/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}


def some(random, **choices):
    """Each keyword with a chance of one in three, and then with one of its values."""
    return {keyword: random.choice(values) for keyword, values in choices.items() if random.random() < 1 / 3}


def random_schema(random, depth=3):
    kind = random.choice(
        ["string", "number", "integer", "enum", "types", *["object", "array", "combined"] * bool(depth) * 2]
    )
    if kind == "string":
        return {"type": kind} | some(random, minLength=[1, 2], maxLength=[1, 2, 4], pattern=PATTERNS)
    if kind in ("number", "integer"):
        bounds = {
            random.choice(pair): NUMBERS for pair in (["minimum", "exclusiveMinimum"], ["maximum", "exclusiveMaximum"])
        }
        multiples = some(random, multipleOf=[2, 5], minimum=[-1, 0.5], maximum=[99, 99.9])
        return {"type": kind} | random.choice([some(random, **bounds), some(random, **bounds), multiples])
    if kind == "enum":
        return {"enum": [random_value(random, {}, 1) for _ in range(3)]} | some(random, maxLength=[1], minimum=[1])
    if kind == "types":
        return random.choice(
            [{}, {"type": "boolean"}, {"type": ["string", "null"]}, {"type": ["integer", "string", "array"]}]
        )
    if kind == "object":
        return object_schema(random, depth)

    def inner():
        return random_schema(random, depth - 1)

    if kind == "array":
        items = some(random, items=[inner(), inner(), False], prefixItems=[[inner()], [inner(), inner()]])
        return {"type": kind} | items | some(random, minItems=[1, 2], maxItems=[1, 3])
    if random.random() < 0.2:
        return {"anyOf": [{"type": "null"}, {"$ref": "#"}]} if depth < 3 else {"type": "array", "items": {"$ref": "#"}}
    if random.random() < 0.2:
        tagged = [{"properties": {"a": {"const": tag}, "b": inner()}, "required": ["a"]} for tag in ("x", 1)]
        return {"type": "object", "oneOf": tagged}
    return {random.choice(["anyOf", "allOf"]): [inner(), random.choice([inner(), {"maxLength": 2, "maximum": 7}])]}


def object_schema(random, depth=3):
    keys = random.sample(KEYS, random.randint(0, 4))
    schema = {"type": "object", "properties": {key: random_schema(random, depth - 1) for key in keys}}
    schema["required"] = [key for key in keys if random.random() < 0.5]
    schema["additionalProperties"] = random.choice([False, False, True, {"type": "integer"}])
    by_pattern = [{"^x": {"type": "boolean"}}, {"^a": {"maxLength": 1}, "b$": {"type": "string"}}]
    return schema | random.choice(
        [{}, some(random, patternProperties=by_pattern, minProperties=[1], maxProperties=[1, 2])]
    )


def random_value(random, schema, depth=4):
    """A value that follows the schema's outline, and may or may not fit it."""
    schema = schema if isinstance(schema, dict) and random.random() < 0.95 else {}
    for keyword in ("anyOf", "allOf", "oneOf"):
        if keyword in schema:
            return random_value(random, {"type": schema.get("type")} | random.choice(schema[keyword]), depth)
    if "enum" in schema or "const" in schema:
        return random.choice(schema.get("enum", [schema.get("const")]))
    kinds = schema.get("type") or ["string", "number", "boolean", "null", *["array", "object"] * (depth > 0)]
    kind = kinds if isinstance(kinds, str) else random.choice(kinds)
    if kind == "object":
        listed = schema.get("properties", {})
        keys = [key for key in listed if random.random() < (0.97 if key in schema.get("required", ()) else 0.5)]
        keys += random.sample(KEYS, random.choice([0, 0, 0, 1, 2]))
        return {key: random_value(random, listed.get(key), depth - 1) for key in keys}
    if kind == "array":
        items = [*schema.get("prefixItems", []), *[schema.get("items")] * 4][: random.randint(0, 4) * (depth > 0)]
        return [random_value(random, each, depth - 1) for each in items]
    if kind == "string":
        return "".join(random.choices(random.choice([CHARACTERS, "ab", "09", "a😀"]), k=random.randint(0, 3)))
    if kind in ("number", "integer"):
        return random.choice(NUMBERS[:10] if kind == "integer" else NUMBERS[:9] + NUMBERS[10:17])
    return random.choice([True, False]) if kind == "boolean" else None


class Speller:
    """Writes a value as JSON, with random escapes, white space, order of keys and forms of numbers."""

    def __init__(self, random):
        self.random = random

    def space(self):
        return self.random.choice(["", "", "", " ", "\n", "\t", "  ", "\r\n", "\n" + " " * 24, " \n\n\t"])

    def listed(self, opening, items, closing):
        return opening + (",".join(self.space() + item + self.space() for item in items) or self.space()) + closing

    def shuffled(self, mapping):
        return self.random.sample(list(mapping.items()), len(mapping))

    def value(self, value):
        if isinstance(value, dict):
            entries = [
                f"{self.key(key)}{self.space()}:{self.space()}{self.value(each)}" for key, each in self.shuffled(value)
            ]
            return self.listed("{", entries, "}")
        if isinstance(value, list):
            return self.listed("[", map(self.value, value), "]")
        if isinstance(value, str):
            return self.string(value)
        if isinstance(value, float):
            plain, scientific = format(Decimal(repr(value)), "f"), format(Decimal(repr(value)), "e")
            return self.random.choice(
                [repr(value), plain, plain + "00", scientific, scientific.upper().replace("+", "")]
            )
        return json.dumps(value)

    def key(self, key):
        return self.string(key)

    def string(self, text, quote='"'):
        return quote + "".join(self.random.choice(self.spellings(each, quote)) for each in text) + quote

    def spellings(self, character, quote):
        digits = character.encode("utf-16-be").hex()
        ways = [
            "".join(f"\\u{case(digits[at : at + 4])}" for at in range(0, len(digits), 4))
            for case in (str.lower, str.upper)
        ]
        ways += ["\\" + _SHORT[character]] * 2 if character in _SHORT else []
        return ways + [character] * 3 * (character >= " " and character not in (quote, "\\"))

    def arguments(self, arguments):
        return self.value(arguments)


class PythonSpeller(Speller):
    def value(self, value):
        is_word = value is None or isinstance(value, bool)
        return repr(value) if is_word and self.random.random() < 0.5 else super().value(value)

    def string(self, text):
        return super().string(text, self.random.choice("\"'"))

    def spellings(self, character, quote):
        return [
            *super().spellings(character, quote),
            "\\'" if character == "'" else ascii(character + "'\"")[1:-4].replace(quote, "\\" + quote),
        ]

    def arguments(self, arguments):
        return self.listed(
            "", [f"{key}={self.space()}{self.value(each)}" for key, each in self.shuffled(arguments)], ""
        )


class XmlSpeller(PythonSpeller):
    def arguments(self, arguments):
        spelled = {
            key: each if isinstance(each, str) else Speller(self.random).value(each) for key, each in arguments.items()
        }
        return "".join(f"<parameter={key}>\n{each}\n</parameter>\n" for key, each in self.shuffled(spelled))


class GemmaSpeller(Speller):
    def string(self, text):
        return f'<|"|>{text}<|"|>'

    def key(self, key):
        return key if '"' not in key and self.random.random() < 0.8 else self.string(key)
