import json
import re
from dataclasses import replace

import jsonschema
import pytest
import torch
import transformers

from qsample import LLM, LogitsSampler, SamplingParams
from tests.runtime.test_llm import mixed_requests


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    record(name={"type": "string", "maxLength": 6}),
    record(ok={"type": "boolean"}, n={"type": "integer", "minimum": -5, "maximum": 99}),
    {"type": "array", "items": {"enum": ["é", 7, None]}, "minItems": 1, "maxItems": 3},
    {"anyOf": [{"type": "string", "pattern": "^[a-z]{2}[0-9]$"}, record(a=record(b={"const": 1}))]},
]


@pytest.fixture(scope="module")
def source(checkpoint):
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint("llama"))


def test_outputs_fit_their_grammars_and_leave_other_slots_alone(llm):
    prompts, params = mixed_requests(6)
    choices, pattern = ['say "hi"', "a|b", "a|bc", "東京\n\\"], r"[0-9]{2}-[é-ë]+x"
    grammars = [*({"json_schema": each} for each in SCHEMAS), {"choices": choices}, {"regex": pattern}] * 3
    guided = [SamplingParams(seed=i, top_k=[0, 5, 1][i // 6], **each) for i, each in enumerate(grammars)]
    done = llm.generate(prompts[:3] + ["Go"] * len(guided) + prompts[3:], params[:3] + guided + params[3:])
    assert done[:3] + done[-3:] == llm.generate(prompts, params)
    for own, each in zip(guided, done[3:-3], strict=True):
        if own.json_schema:
            jsonschema.validate(json.loads(each.text), own.json_schema)
        elif own.choices:
            assert each.text in choices
        else:
            assert re.fullmatch(pattern, each.text) or each.finish_reason == "length"


def check_outputs_under_schemas(llm, count):
    """Generate `count` documents under the bounded schemas, check that each is whole and valid, and return them."""
    schemas = SCHEMAS * (count // len(SCHEMAS))
    done = llm.generate(["JSON:"] * count, [SamplingParams(seed=i, json_schema=each) for i, each in enumerate(schemas)])
    for each, schema in zip(done, schemas, strict=True):
        assert each.finish_reason == "stop"
        jsonschema.validate(json.loads(each.text), schema)
    return [each.text for each in done]


def test_two_hundred_outputs_under_bounded_schemas_parse_and_validate(llm):
    assert len(set(check_outputs_under_schemas(llm, 200))) > 60


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ({"json_schema": "{not json"}, "json_schema is not valid"),
        ({"json_schema": {"type": "no such type"}}, "json_schema is not valid"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "json_schema is not valid"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema is not valid"),
        ({"json_schema": {"const": {1, 2}}}, "json_schema is not valid"),
        ({"json_schema": nested(5000)}, "json_schema"),
        ({"json_schema": {"const": "x" * 70000}}, "the limit is 65536"),
        ({"regex": "(a"}, "regex is not valid"),
        ({"regex": "\ud800"}, "regex is not valid"),
    ],
    ids=range(9),
)
def test_a_bad_grammar_fails_its_request_alone_and_takes_no_slot(llm, monkeypatch, grammar, message):
    batch, admitted, good = llm._runner.worker.engine.batch, [], SamplingParams(seed=1, max_tokens=4)
    admit = batch.admit
    monkeypatch.setattr(batch, "admit", lambda *arguments: (admitted.append(1), admit(*arguments)))
    failed, beside = llm.generate(["a", "b"], [SamplingParams(**grammar), good])
    assert (failed.finish_reason, failed.token_ids, len(admitted)) == ("error", [], 1)
    assert message in failed.error
    assert [beside] == llm.generate("b", good)


def test_bans_give_transformers_tokens(llm, source):
    prompt, greedy = [5, 6, 7, 5, 6], SamplingParams(temperature=0, max_tokens=40, suppress_tokens=range(260, 320))
    (plain,) = llm.generate(prompt, greedy)
    first, second, third = plain.token_ids[:3]
    cases = [{"no_repeat_ngram_size": size} for size in (1, 2, 3)]
    cases += [{"bad_words": words} for words in ([[second]], [[6, first]], [[first, second, third], [1]])]
    cases.append({"suppress_tokens": [*greedy.suppress_tokens, first]})
    for case, done in zip(cases, llm.generate([prompt] * 7, [replace(greedy, **case) for case in cases]), strict=True):
        theirs = {"suppress_tokens": list(greedy.suppress_tokens)} | case
        theirs["bad_words_ids"] = theirs.pop("bad_words", None)
        expected = source.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=40, **theirs)[0, 5:]
        assert done.token_ids == expected.tolist() != plain.token_ids, case


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"regex": "a", "choices": ["a"]}, "regex cannot be combined with choices"),
        ({"regex": "a", "ignore_eos": True}, "regex cannot be combined with ignore_eos"),
        ({"choices": []}, "choices must be a non-empty list"),
        ({"choices": "ab"}, "choices must be a list"),
        ({"json_schema": 5}, "json_schema must be an object"),
        ({"bad_words": [[]]}, "a word in bad_words"),
        ({"bad_words": [[999]]}, "999 in bad_words"),
        ({"suppress_tokens": [999]}, "999 in suppress_tokens"),
    ],
)
def test_senseless_constraints_are_refused(llm, values, message):
    with pytest.raises(ValueError, match=message):
        llm.generate("a", SamplingParams(**values))


def test_a_static_bundle_takes_masks(bundle, llm):
    params = [SamplingParams(seed=1, max_tokens=6), SamplingParams(seed=2, regex="[a-f]{5}")]
    done = LLM(bundle("llama", batch_size=3, prefill_length=16)).generate(["a", "bcd"], params)
    assert done == llm.generate(["a", "bcd"], params)
    assert done[0].error is None and re.fullmatch("[a-f]{5}", done[1].text)


@pytest.mark.parametrize("values", [{"regex": "a"}, {"num_beams": 2}, {"suppress_tokens": [1]}])
def test_the_sampler_alone_refuses_what_it_cannot_do(sampler_bundle, values):
    with pytest.raises(ValueError, match=f"{next(iter(values))} needs LLM"):
        LogitsSampler(sampler_bundle(4)).admit(0, SamplingParams(**values))
