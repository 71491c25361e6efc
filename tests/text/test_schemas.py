"""A schema's mask admits every spelling of each valid document, and no invalid one. `jsonschema` is the judge."""

import datetime
import ipaddress
import json
import re
from collections import Counter
from random import Random

import numpy as np
import pytest
from jsonschema import Draft202012Validator, ValidationError, validators
from llguidance import LLMatcher, LLTokenizer

from qsample.text.grammar_source import GrammarError
from qsample.text.parameter_grammar import tried
from qsample.text.schema.objects import MAX_EARLY_KEYS
from tests.text.documents import Speller, random_schema, random_value

BYTES = LLTokenizer("byte")


def _pattern(validator, pattern, value, _):
    """Patterns as ECMAScript reads them. Python's $ lets a line break pass, and its \\w is not ASCII."""
    if isinstance(value, str) and not re.search(pattern.replace("$", r"\Z"), value, re.ASCII):
        yield ValidationError(pattern)


Judge = validators.extend(Draft202012Validator, {"pattern": _pattern})


def mask_of(schema):
    return LLMatcher(BYTES, tried("json_schema", json.dumps(schema))["source"], log_level=0)


def admits(start, text):
    matcher = start.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def wandered(start, random):
    """A text that follows the mask at random, with a liking for what closes things, or None if it gets long."""
    matcher, data = start.deep_copy(), b""
    for _ in range(150):
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"))
        assert not matcher.is_error(), data
        if matcher.is_accepting() and (allowed[0] > 255 or random.random() < 0.3):
            return data.decode()
        choices = [each for each in allowed.tolist() if each < 256]
        (byte,) = random.choices(choices, [30 if each in b'"]}\\' else 0.1 if each <= 32 else 1 for each in choices])
        matcher.consume_token(byte)
        data += bytes([byte])
    return None


def test_a_document_is_admitted_in_any_spelling_if_and_only_if_it_is_valid(seeds=range(200)):
    counts = Counter()
    for seed in seeds:
        random = Random(seed)
        schema, speller = random_schema(random), Speller(random)
        values = [random_value(random, schema) for _ in range(12)]
        try:
            start, judge = mask_of(schema), Judge(schema)
        except GrammarError as error:
            if "leads back to itself" not in str(error):
                assert "no value fits" in str(error) and not any(map(Judge(schema).is_valid, values)), (schema, error)
            continue
        for value in values:
            text = speller.space() + speller.value(value) + random.choice(["", "\n", " \r\n"])
            assert json.loads(text) == value
            assert admits(start, text) == judge.is_valid(value), (seed, schema, text)
            counts[judge.is_valid(value)] += 1
        if (text := wandered(start, random)) is not None:
            assert judge.is_valid(json.loads(text)), (seed, schema, text)
            counts["wandered"] += 1
    assert min(counts[True], counts[False]) > 500 and counts["wandered"] > 100, counts


def test_a_number_is_admitted_if_and_only_if_it_is_within_its_bounds(seeds=range(40)):
    for random in map(Random, seeds):

        def number(random=random):
            return float(f"{random.choice('+-+')}{random.choice([0, 1, 9, 10, 99, 105, 1234])}e{random.randint(-4, 2)}")

        least, most = sorted([number(), number()])
        schema = {random.choice(["minimum", "exclusiveMinimum"]): least, "maximum": most + (least == most)}
        start = mask_of(schema)
        for value in [least, most, *(number() for _ in range(25))]:
            text = Speller(random).value(value)
            assert admits(start, text) == Judge(schema).is_valid(value), (schema, text)


MANY = {f"k{index}": {"type": "integer"} for index in range(80)}
EARLY = ", ".join(f'"x{index}": 0' for index in range(MAX_EARLY_KEYS))


@pytest.mark.parametrize(
    ("schema", "admitted", "refused"),
    [
        ({"maxLength": 1}, [r'"\ud83d\uDE00"', r'"\/"', '"\x7f"'], [r'"\ud83d"', r'"\ude00"', '"\n"', r'"\x41"']),
        ({"properties": {"a": {"type": "null"}}}, [r'{"\u0061": null}'], [r'{"\u0061": 1}', '{"a": null, "a": null}']),
        ({"type": "integer"}, ["-0", "1" * 40], ["1.0", "01", "1" * 400]),
        ({"type": "number"}, ["15e2", "0.5E-03", "1.7976931348623157e308", "-0.0"], ["1e999", "1.", ".5", "NaN"]),
        ({"exclusiveMinimum": 0, "exclusiveMaximum": 1}, ["5e-324", "0.9990"], ["1e-400", "0." + "9" * 20, "0.0", "1"]),
        ({"minimum": 1, "exclusiveMinimum": True, "type": "integer"}, ["2"], ["1"]),
        ({"type": "number", "multipleOf": 0.25, "maximum": 2}, ["0.75", "1.5", "1.50", "2", "2.0"], ["0.3", "2.25"]),
        ({"multipleOf": 0.01}, ["1.5", "-0.070", "3"], ["0.001", "1."]),
        ({"enum": [0.5, 1]}, ["1", "1.0", "5e-1"], ["1.5"]),
        ({"multipleOf": 3}, ["9", "-12.0"], ["10", "9.5"]),
        ({"pattern": r"^\p{Lu}\p{Ll}+\s(?i:ok)$"}, [r'"\u00c9lan\u00a0OK"', '"Émile oK"'], ['"élan ok"', '"Élanok"']),
        ({"pattern": r"^[\w-]+\x{e9}\uD83D\uDE00$"}, ['"a-_é😀"'], ['"éé😀"']),
        ({"pattern": "(^a$)|(?:^b|c)d"}, ['"a"', '"bde"', '"ecd"'], ['"ae"', '"ebd"']),
        ({"pattern": "^(?:^a$|b)$"}, ['"a"', '"b"'], ['"ba"', '"bb"']),
        ({"pattern": r"^[+-\d]+$", "maxLength": 2**32}, ['"-5"'], ['","']),
        (
            {"items": {"$id": "#/items", "items": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"const": 1}}},
            ["[[1]]"],
            ["[[2]]"],
        ),
        ({"format": "uri"}, [r'"https:\/\/u@[::1]:80\/a%20b?c#d"', '"mailto:a@b"'], ['"a b"', '"/a"', '"a:%2"']),
        ({"format": "email"}, ['"a.b+c@d-e.f"'], ['"a"', '"a..b@c"', '"a@-b"']),
        ({"format": "date-time"}, ['"2024-02-29T23:59:59.5+01:00"'], ['"2024-02-29T24:00:00Z"', '"2024-02-29"']),
        ({"format": "duration"}, ['"P1Y2M3DT4H5M6S"', '"P2W"', '"PT5M"'], ['"P"', '"PT"', '"P1H"']),
        ({"items": [{"const": 1}], "additionalItems": False}, ["[]", "[1]"], ["[2]", "[1, 1]"]),
        ({"$defs": {"a": {"$anchor": "n", "type": "null"}}, "items": {"$ref": "#n"}}, ["[null]"], ["[1]"]),
        ({"$defs": {"a b": {"type": "null"}}, "$ref": "#/$defs/a%20b"}, ["null"], ["1"]),
        ({"properties": {"a": {"pattern": "^ab$", "maxLength": 1, "type": "string"}}}, ["{}"], ['{"a": "ab"}']),
        ({"required": ["a"]}, ['{"x": 0, "y": 0, "a": 0, "z": 0}'], ['{"x": 0, "y": 0, "z": 0, "a": 0}']),
        (
            {"required": ["a"], "additionalProperties": True},
            [f'{{{EARLY}, "a": 0, "y": 0}}'],
            [f'{{{EARLY}, "y": 0, "a": 0}}'],
        ),
        (
            {"properties": MANY, "required": list(MANY)[:70]},
            [json.dumps(dict.fromkeys([*list(MANY)[49::-1], *list(MANY)[50:]], 0))],
            [json.dumps(dict.fromkeys(list(MANY)[:69], 0)), json.dumps(dict.fromkeys(list(MANY)[1:], 0))],
        ),
        ({}, ["[" + " " * 8 + "1]", "[\n" + " " * 64 + "1]"], ["[" + " " * 9 + "1]", "[" + "\n" * 10 + "1]"]),
        (
            {"x-guidance": {"whitespace_flexible": False}, "required": ["a"]},
            [r'{"a": [1, "\u00e9"]}'],
            ['{"a":1}', " 1", "[ 1]", r'"\u0061"', '{"b": 1, "a": 1}'],
        ),
        ({"x-guidance": {"item_separator": ",", "key_separator": ":"}}, ['{"a":[1,2]}'], ['{"a": 1}']),
    ],
    ids=lambda value: json.dumps(value)[:40] if isinstance(value, dict) else "",
)
def test_what_the_random_schemas_do_not_reach(schema, admitted, refused):
    start = mask_of(schema)
    assert [text for text in admitted + refused if admits(start, text)] == admitted


def test_references_to_one_union_share_its_rule():
    def size(count):
        sides = {side: {"$ref": "#"} for side in ("left", "right")}
        kinds = [{"properties": {"op": {"const": index}} | sides, "required": ["op"]} for index in range(count)]
        return len(tried("json_schema", json.dumps({"anyOf": kinds}))["source"])

    assert size(20) < 2 * size(10)


def parses(reader, text):
    try:
        reader(text)
    except ValueError:
        return False
    return True


def test_dates_and_addresses_are_those_that_python_reads():
    random = Random(0)
    dates = [
        f"{year}-{month:02}-{day}" for year in (1900, 2000, 2023, 2024) for month in range(14) for day in range(28, 33)
    ]
    groups = ["1", "ab", "FFFF", "0", "", "", "12345", "1.2.3.4"]
    addresses = [
        ":".join(random.choices(groups, [5, 5, 5, 5, 2, 2, 0.3, 1], k=random.randint(3, 9))) for _ in range(600)
    ]
    for name, reader, texts in (
        ("date", datetime.date.fromisoformat, dates),
        ("ipv6", ipaddress.IPv6Address, addresses),
    ):
        start, expected = mask_of({"format": name}), [parses(reader, text) for text in texts]
        assert [admits(start, f'"{text}"') for text in texts] == expected and sum(expected) > 30


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"pattern": "(?!a)"}, "a pattern cannot have"),
        ({"pattern": r"a\b"}, "a pattern cannot have"),
        ({"pattern": "a^b"}, "only at its end"),
        ({"pattern": "[b-a]"}, "a pattern cannot have"),
        ({"format": "path"}, "the format 'path' cannot be enforced"),
        ({"not": {}}, "not cannot be enforced"),
        ({"type": "int"}, "type cannot be 'int'"),
        ({"minProperties": 2}, "a key could be written twice"),
        ({"$ref": "file:///schema.json"}, "must point inside the schema"),
        ({"$ref": "#"}, "leads back to itself"),
        ({"type": "string", "enum": [1]}, "no value fits"),
    ],
)
def test_a_refusal_gives_its_reason(schema, reason):
    with pytest.raises(GrammarError, match=f"json_schema is not valid: .*{reason}"):
        mask_of(schema)
