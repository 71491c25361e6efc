"""One real checkpoint, end to end."""

import json

import pytest
import torch
import transformers
from click.testing import CliRunner

from qsample import LLM, SamplingParams
from qsample.cli import main
from qsample.exporter.cache_type import PROSE
from qsample.store.checkpoint import find
from tests.runtime.test_constraints import check_outputs_under_schemas
from tests.text.test_tools import TOOLS, check_calls

PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "Il était une fois, à 東京 😀", "1, 2, 3, 5, 8,"]
SETTINGS = [{"temperature": 0.8, "top_k": 50, "top_p": 0.95, "repetition_penalty": 1.1}, {"top_p": 0.9}, {}]
SEEDED = [SamplingParams(seed=i, max_tokens=8 + 2 * i, **SETTINGS[i % 3]) for i in range(8)]


@pytest.fixture(scope="module")
def real(smollm2):
    return LLM(smollm2, slots=8)


@pytest.fixture(scope="module")
def source():
    folder = find("smollm2").folder
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return transformers.AutoTokenizer.from_pretrained(folder), model


def test_greedy_output_equals_transformers(real, source):
    tokenizer, model = source
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    theirs = [tokenizer(prompt).input_ids for prompt in PROMPTS]
    theirs.append(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))
    ours = real.generate(
        [*PROMPTS, real.chat_prompt(chat)], SamplingParams(temperature=0, max_tokens=64, min_tokens=64)
    )
    for ids, done in zip(theirs, ours, strict=True):
        # If each of our tokens is the likeliest after those before it, greedy decoding writes the same ones.
        with torch.no_grad():
            logits = model(torch.tensor([ids + done.token_ids[:-1]]), logits_to_keep=64).logits[0]
        logits[:, model.generation_config.eos_token_id] = -torch.inf  # as min_tokens does
        expected = logits.argmax(-1).tolist()
        assert done.token_ids == expected and len(expected) == 64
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


def test_outputs_under_bounded_schemas_parse_and_validate(real):
    check_outputs_under_schemas(real, 8)


def test_a_special_tokens_name_is_text_in_a_grammar_and_can_stop_the_output(real):
    name = "<|im_end|>"
    params = [SamplingParams(choices=[name]), SamplingParams(json_schema={"const": name})]
    params.append(SamplingParams(logit_bias={1: 100}, stop=["<|im_start|>"], max_tokens=9))
    done = real.generate(["Hi"] * 3, params)
    assert [done[0].text, json.loads(done[1].text), done[2].text] == [name, name, ""]
    assert {each.finish_reason for each in done} == {"stop"}
    assert done[2].token_ids == [1]


def seeded(llm, count=8):
    done = llm.generate((PROMPTS * 2)[:count], SEEDED[:count])
    assert [each.error for each in done] == [None] * count
    return done


def test_seeded_output_is_the_same_in_one_slot_and_in_eight(bundle, llm):
    """This holds for any model, so a tiny one checks it."""
    assert seeded(LLM(bundle("llama"), slots=1)) == seeded(llm)


def test_seeded_output_is_the_same_on_torch(smollm2, real):
    assert seeded(LLM(smollm2, slots=8, backend="torch")) == seeded(real)


@pytest.mark.openvino
def test_seeded_output_is_the_same_on_openvino(smollm2, real):
    assert seeded(LLM(smollm2, slots=3, backend="openvino"), 3) == seeded(real, 3)


def test_it_passes_verify(smollm2):
    result = CliRunner().invoke(main, ["verify", "--model", str(smollm2), "--tokens", "128", "--max-context", "2400"])
    assert result.exit_code == 0, result.output


def test_prompt_logprobs_equal_transformers_across_chunks_and_from_the_prefix_cache(real, source):
    tokenizer, model = source
    ids = tokenizer(PROSE.read_text()).input_ids[:300]
    for prompt, reused in ((ids, 0), ([*ids[:280], *ids[:10]], 279)):
        with real._runner.running(real._runner.jobs(prompt, SamplingParams(prompt_logprobs=0, max_tokens=1))) as (job,):
            found = job.result.result().prompt_logprobs
        with torch.no_grad():
            logprobs = model(torch.tensor([prompt])).logits[0, :-1].double().log_softmax(-1)
        expected = logprobs.gather(1, torch.tensor(prompt[1:])[:, None])[:, 0].tolist()
        assert job.request.reused == reused and found == pytest.approx([None, *expected], abs=1e-3)


def test_required_tool_calls_validate(real):
    keywords = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    done = real.chat([{"role": "user", "content": "Do something."}], SamplingParams(seed=0, n=4), **keywords)
    assert [(each.finish_reason, len(check_calls(each))) for each in done] == [("tool_calls", 1)] * 4
