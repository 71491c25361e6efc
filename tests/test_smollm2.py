"""One real checkpoint, end to end."""

import json

import jsonschema
import pytest
import torch
import transformers
from click.testing import CliRunner

from qsample import LLM, SamplingParams
from qsample.cli import main
from tests.runtime.test_constraints import SCHEMAS

HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "Il était une fois, à 東京 😀", "1, 2, 3, 5, 8,"]


@pytest.fixture(scope="module")
def real(smollm2):
    return LLM(smollm2, slots=8)


@pytest.fixture(scope="module")
def source():
    model = transformers.AutoModelForCausalLM.from_pretrained(HUB_ID, dtype=torch.float32)
    return transformers.AutoTokenizer.from_pretrained(HUB_ID), model


def test_greedy_output_equals_transformers(real, source):
    tokenizer, model = source
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    theirs = [tokenizer(prompt).input_ids for prompt in PROMPTS]
    theirs.append(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))
    ours = real.generate(
        [*PROMPTS, real.chat_prompt(chat)], SamplingParams(temperature=0, max_tokens=64, min_tokens=64)
    )
    for ids, done in zip(theirs, ours, strict=True):
        expected = model.generate(torch.tensor([ids]), do_sample=False, min_new_tokens=64, max_new_tokens=64)[
            0, len(ids) :
        ]
        assert done.token_ids == expected.tolist()
        assert done.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_beam_search_and_bans_give_transformers_tokens(real, source):
    tokenizer, model = source
    words = ["Paris", "the capital"]
    as_ids = [tokenizer(form).input_ids for word in words for form in (word, f" {word}")]
    cases = [
        (PROMPTS[0], {"num_beams": 4}, None),
        (PROMPTS[3], {"num_beams": 3, "length_penalty": 2.0, "no_repeat_ngram_size": 2}, None),
        (PROMPTS[0], {"bad_words": words}, {"bad_words_ids": as_ids}),
        ("a b a b a b a", {"no_repeat_ngram_size": 3}, None),
    ]
    ours = real.generate(
        [case[0] for case in cases], [SamplingParams(temperature=0, max_tokens=12, **c[1]) for c in cases]
    )
    plain = real.generate([case[0] for case in cases], SamplingParams(temperature=0, max_tokens=12))
    for (prompt, options, theirs), done, unchanged in zip(cases, ours, plain, strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        expected = model.generate(ids, do_sample=False, max_new_tokens=12, **(theirs or options))[0, ids.shape[1] :]
        assert done.token_ids == expected.tolist() != unchanged.token_ids


def test_two_hundred_outputs_under_bounded_schemas_parse_and_validate(smollm2):
    llm, schemas = LLM(smollm2, slots=50), SCHEMAS * (200 // len(SCHEMAS))
    done = llm.generate(["JSON:"] * 200, [SamplingParams(seed=i, json_schema=each) for i, each in enumerate(schemas)])
    for each, schema in zip(done, schemas, strict=True):
        assert each.finish_reason == "stop"
        jsonschema.validate(json.loads(each.text), schema)
    assert len({each.text for each in done}) > 60


def test_seeded_output_is_the_same_in_one_slot_in_eight_and_on_every_cpu_back_end(smollm2, real):
    settings = [{"temperature": 0.8, "top_k": 50, "top_p": 0.95, "repetition_penalty": 1.1}, {"top_p": 0.9}, {}]
    params = [SamplingParams(seed=i, max_tokens=8 + 2 * i, **settings[i % 3]) for i in range(8)]
    expected = real.generate(PROMPTS * 2, params)
    assert LLM(smollm2, slots=1).generate(PROMPTS * 2, params) == expected
    assert LLM(smollm2, slots=8, backend="torch").generate(PROMPTS * 2, params) == expected
    assert LLM(smollm2, slots=3, backend="openvino").generate(PROMPTS[:3], params[:3]) == expected[:3]


def test_the_alias_generates_and_compiles(smollm2):
    command = ["generate", "--model", "smollm2", "--prompt", PROMPTS[0], "--temperature", "0", "--max-tokens", "1"]
    assert CliRunner().invoke(main, command).stdout == " Paris\n"
    assert CliRunner().invoke(main, ["compile", "--model", "smollm2"]).exit_code == 0
    assert (smollm2 / "model.plan").stat().st_size > 500e6


def test_it_passes_verify(smollm2):
    result = CliRunner().invoke(main, ["verify", "--model", str(smollm2), "--tokens", "128"])
    assert result.exit_code == 0, result.output
