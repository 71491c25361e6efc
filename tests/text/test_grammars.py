"""A request that ends with `stop` matches its constraint, whatever the tokenizer. A hard grammar harms no other."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qsample import SamplingParams
from tests.checkpoints import SPECIAL
from tests.text.tokenizers_of_each_kind import ADDED, FOREIGN, KINDS

PIECES = ["Hello", " there", " ", "a", "\x7f", '"', "\\", "/", "|", *FOREIGN, *ADDED, *SPECIAL]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
CHAIN = {
    "$ref": "#/$defs/0",
    "$defs": {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(1250)} | {"1250": {}},
}
# It compiles, but the mask after its first letter exceeds a limit of the lexer. No output can end before that mask.
TANGLE = "a?" * 2000 + "a{20}"


def constrained(llm, seed=0, **values):
    return llm.generate("a", SamplingParams(seed=seed, **{"max_tokens": 200} | values))[0]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(choices=st.lists(TEXTS, min_size=1, max_size=3), seed=st.integers(0, 99), is_chat=st.booleans())
def test_a_literal_is_text_whatever_token_spells_it(llm_with, kind, choices, seed, is_chat):
    llm = llm_with(kind)
    prompt = llm.chat_prompt([{"role": "user", "content": "a"}]) if is_chat else "a"
    grammars = [{"choices": choices}, {"json_schema": {"enum": choices}}]
    picked, written = llm.generate([prompt] * 2, [SamplingParams(seed=seed, **each) for each in grammars])
    assert (picked.finish_reason, written.finish_reason) == ("stop", "stop"), (picked.error, written.error)
    assert picked.text in choices and json.loads(written.text) in choices


@pytest.mark.parametrize("kind", KINDS)
def test_a_pattern_of_added_tokens_gives_its_text(llm_with, kind):
    done = constrained(llm_with(kind), regex="<think>a</think>")
    assert (done.text, done.finish_reason) == ("<think>a</think>", "stop")


def test_a_complete_grammar_outranks_min_tokens_and_an_open_one_obeys_it(llm):
    done = constrained(llm, json_schema={"type": "boolean"}, min_tokens=8)
    assert (done.text in ("true", "false"), done.finish_reason) == (True, "stop")
    assert len(constrained(llm, regex="[0-9]+", min_tokens=8, logit_bias={1: 100}).text) == 8


def test_there_can_be_thousands_of_choices(llm):
    choices = [f"{index * 7919:x}" for index in range(4096)]
    assert constrained(llm, choices=choices).text in choices


def test_a_stop_that_cuts_the_grammar_short_is_not_reported_as_its_end(llm):
    (b,) = llm._runner.preparation.tokenizer.encode_plain("b")
    for stop in ({"stop": "b"}, {"stop_token_ids": [b]}):
        ends = [constrained(llm, regex=pattern, **stop) for pattern in ("abc", "a(bc)?")]
        assert [(done.text, done.finish_reason) for done in ends] == [("a", "length"), ("a", "stop")]


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ({"json_schema": CHAIN}, "too complex"),
        ({"json_schema": {"type": "integer", "multipleOf": 999983}}, "too complex"),
        ({"regex": "a?" * 30000}, "too complex"),
        ({"regex": TANGLE}, "cannot go on: it is too complex"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"x-guidance": {"item_separator": "x"}}}, "could break the JSON"),
        (
            {"json_schema": {"oneOf": [{"type": "string"}, {"maxLength": 3}], "x-guidance": {"coerce_one_of": True}}},
            "Use anyOf",
        ),
    ],
    ids=range(7),
)
def test_what_cannot_be_enforced_within_the_limits_is_refused_alone(llm, grammar, reason):
    refused, beside = llm.generate(["a", "a"], [SamplingParams(**grammar), SamplingParams(choices=["ok"])])
    assert (refused.finish_reason, beside.text) == ("error", "ok")
    assert reason in refused.error


def test_an_output_that_exceeds_a_limit_harms_no_other_of_the_same_grammar(llm):
    pattern = f"o[0-9]{{300}}|x[0-9]{{280}}{TANGLE}"
    easy, hard = (
        SamplingParams(regex=pattern, seed=0, max_tokens=400, logit_bias={token: 100})
        for token in llm._runner.preparation.tokenizer.encode_plain("ox")
    )
    (alone,) = llm.generate("a", easy)
    assert re.fullmatch("o[0-9]{300}", alone.text)
    together = llm.generate(["a"] * 12, [easy, hard] * 6)  # more than there are slots
    assert [done.finish_reason for done in together] == ["stop", "error"] * 6
    assert {done.text for done in (*together[::2], *llm.generate("a", easy))} == {alone.text}


SMALL = st.integers(-2, 3)
SCHEMAS = st.recursive(
    st.fixed_dictionaries(
        {"type": st.sampled_from(["string", "integer", "number", "boolean", "null"])},
        optional={"minimum": SMALL, "maximum": SMALL, "maxLength": SMALL, "multipleOf": SMALL, "const": TEXTS | SMALL},
    )
    | st.sampled_from([{"$ref": "#"}, {}, {"enum": []}, {"pattern": "("}]),
    lambda inner: st.one_of(
        st.fixed_dictionaries({"type": st.just("array"), "items": inner, "maxItems": SMALL}),
        st.dictionaries(st.sampled_from(["anyOf", "allOf", "oneOf"]), st.lists(inner, max_size=2), max_size=1),
        st.dictionaries(TEXTS, inner, max_size=2).map(
            lambda own: {"type": "object", "properties": own, "required": list(own), "additionalProperties": False}
        ),
    ),
    max_leaves=4,
)
PATTERNS = st.lists(st.sampled_from([*"ab|*+?()./", "[^a]", "{2}", "{0,3}", "é", "[0-9]", "\n"]), max_size=7).map(
    "".join
)


def test_any_schema_is_refused_or_holds(llm):
    validated = []

    @settings(max_examples=150)
    @given(SCHEMAS, st.integers(0, 99))
    def check(schema, seed):
        done = constrained(llm, seed, json_schema=schema, max_tokens=40, logit_bias={1: 5})
        if done.finish_reason == "stop":
            jsonschema.Draft202012Validator(schema).validate(json.loads(done.text))
            validated.append(schema)

    check()
    assert len(validated) > 30, "too few requests gave a document to check"


def test_any_pattern_is_refused_or_holds(llm):
    matched = []

    @settings(max_examples=150)
    @given(PATTERNS, st.integers(0, 99))
    def check(pattern, seed):
        done = constrained(llm, seed, regex=pattern, max_tokens=20, logit_bias={1: 5})
        # Python refuses stacked quantifiers, or reads them otherwise.
        if done.finish_reason == "stop" and not re.search(r"[*+?}][*+{]|[*+?}]\?[*+?{]", pattern):
            assert re.fullmatch(pattern, done.text)
            matched.append(pattern)

    check()
    assert len(matched) > 30, "too few requests gave a text to check"
