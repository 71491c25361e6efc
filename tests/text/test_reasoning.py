"""Reasoning together with calls, grammars, stop strings and a budget."""

import json
from dataclasses import replace

import pytest

from qsample import LLM, QsampleError, SamplingParams
from tests.text.templates import FORMATS, with_format
from tests.text.test_call_formats import BREST, TIDE, XML, said
from tests.text.test_chat import user
from tests.text.test_tools import THOUGHTS, Masked, functions, replay, spelled

ALL = THOUGHTS | {"harmony": "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>"}
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", f"<think>\nHm.\n{CALL}"),
        ("opens-thinking", f"Hm.\n{CALL}"),
        ("qwen3.5", f"<think>Hm.\n<tool_call>\n{XML}"),
        ("ministral", '[THINK]Hm.[TOOL_CALLS]tide[ARGS]{"port": "Brest"}'),
    ],
)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_ends_the_reasoning(llm_in, name, text, choice):
    done = said(llm_in, name, text, tools=TIDE, tool_choice=choice)
    assert (done.reasoning, done.text, functions(done), done.finish_reason) == ("Hm.", "", [BREST], "tool_calls")


def test_a_reply_with_tools_can_end_in_its_reasoning(llm_in):
    done = said(llm_in, "qwen3", "<think>Hm.", tools=TIDE)
    assert (done.reasoning, done.finish_reason) == ("Hm.", "stop")


@pytest.mark.parametrize("name", ALL)
def test_a_stop_string_applies_to_the_answer_alone(llm_in, name):
    done = said(
        llm_in,
        name,
        ALL[name].format("I end with DONE.") + "Four. DONE more",
        params=SamplingParams(seed=0, stop="DONE"),
    )
    assert (done.reasoning, done.text, done.finish_reason) == ("I end with DONE.", "Four. ", "stop")


def test_the_closing_as_a_stop_string_asks_for_the_reasoning_alone(llm_in):
    ids = spelled("qwen3", "<think>Hm.</think>Four.")
    done = replay(llm_in("qwen3"), ids, params=SamplingParams(stop="</think>"))
    assert (done.reasoning, done.text, done.finish_reason, done.token_ids) == ("Hm.", "", "stop", ids[:-5])
    assert (
        replay(llm_in("qwen3"), ids, params=SamplingParams(stop="</think>", json_schema={})).finish_reason == "length"
    )


@pytest.mark.parametrize("name", ["qwen3", "opens-thinking", "gemma4", "harmony"])
@pytest.mark.parametrize(
    "grammar",
    [
        {"json_schema": {"type": "array"}},
        {"regex": r"\[\d\]"},
        {"choices": ["[4]", "[5]"]},
        {"grammar": 'root ::= "[" [0-9] "]"'},
    ],
    ids=lambda grammar: next(iter(grammar)),
)
def test_a_grammar_holds_the_answer_after_the_reasoning(llm_in, name, grammar):
    params, thought = SamplingParams(seed=0, **grammar), ALL[name].format("Two and two.")
    done = said(llm_in, name, thought + "[4]", params=params)
    assert (done.reasoning, done.text, done.finish_reason) == ("Two and two.", "[4]", "stop")
    for wrong in (thought + "Four", thought, thought[:-12]):
        with pytest.raises(Masked):
            said(llm_in, name, wrong, params=params)


@pytest.mark.parametrize(
    ("name", "text", "pattern", "expected"),
    [
        ("qwen3", "4", r"\d", (None, "4")),
        ("qwen3", "<think>a</think>b", "<think>.</think>.", (None, "<think>a</think>b")),
        ("opens-thinking", "a</think>\n\n b", " b", ("a", " b")),
    ],
)
def test_whatever_a_grammar_can_begin_with_is_its_own(llm_in, name, text, pattern, expected):
    done = said(llm_in, name, text, params=SamplingParams(seed=0, regex=pattern))
    assert (done.reasoning, done.text) == expected


def test_with_thinking_off_a_document_comes_at_once(llm_in):
    with pytest.raises(Masked):
        keywords = {"params": SamplingParams(json_schema={}), "chat_template_kwargs": {"enable_thinking": False}}
        said(llm_in, "qwen3", "<think>a</think>4", **keywords)


def thinking_prompt(llm, name, **keywords):
    """A prompt that ends inside the reasoning, so that a model with random weights goes on with it."""
    prompt = llm.chat_prompt(user("Hi"), **keywords)
    prompt += spelled(name, ALL[name].partition("{}")[0])
    prompt.turn = replace(prompt.turn, is_reasoning=True)
    return prompt


@pytest.mark.parametrize("name", ["opens-thinking", "gemma4", "harmony"])
@pytest.mark.parametrize("budget", [0, 7])
def test_a_budget_closes_the_reasoning_and_the_answer_follows(llm_in, name, budget):
    llm, closing = llm_in(name), spelled(name, ALL[name].partition("{}")[2].strip())
    letters = dict.fromkeys(spelled(name, "abcdefgh"), 20)
    params = SamplingParams(
        seed=0, max_tokens=budget + len(closing) + 3, logit_bias=letters, suppress_tokens=closing[:1]
    )
    (free,) = llm.generate(thinking_prompt(llm, name), params)
    (done,) = llm.generate(thinking_prompt(llm, name), replace(params, thinking_token_budget=budget))
    assert done.token_ids[:-3] == free.token_ids[:budget] + closing
    assert (done.reasoning or "", len(done.text)) == (free.reasoning[:budget], 3)


@pytest.mark.parametrize("name", ["opens-thinking", "harmony"])
def test_after_a_budget_come_a_valid_document_and_whole_characters(llm_in, name):
    llm = llm_in(name)
    params = SamplingParams(seed=0, n=16, thinking_token_budget=5, json_schema={"enum": [1, 2]})
    done = llm.generate(thinking_prompt(llm, name), params)
    assert {(json.loads(each.text), each.finish_reason) for each in done} == {(1, "stop"), (2, "stop")}
    assert all(
        len((each.reasoning or "").encode()) <= 5 + 3 and "\ufffd" not in (each.reasoning or "") for each in done
    )


def test_a_budget_counts_from_the_opening_and_leaves_a_short_thought_alone(llm_in):
    params = SamplingParams(seed=0, thinking_token_budget=5)
    assert said(llm_in, "qwen3", "<think>abcde</think>No limit here", params=params).text == "No limit here"
    assert said(llm_in, "qwen3", "<think>abc</think>No limit here", params=params).text == "No limit here"
    assert said(llm_in, "hermes", "<think>No reasoning here", params=params).text == "<think>No reasoning here"
    with pytest.raises(Masked, match=r"abcdef$"):
        said(llm_in, "qwen3", "<think>abcdef", params=params)


def test_a_budget_holds_for_a_raw_prompt_and_under_speculation(bundle, tmp_path):
    folder = with_format(bundle("llama", speculative_tokens=4), tmp_path / "b", "qwen3")
    params = SamplingParams(
        temperature=0, max_tokens=30, thinking_token_budget=9, logit_bias={spelled("qwen3", "a")[0]: 50}
    )
    (plain,), (drafted,) = (LLM(folder, speculate=how).generate("aaaa<think>", params) for how in (None, "lookup"))
    assert plain.text == drafted.text == "a" * 9 + "</think>" + "a" * 13 and drafted.accepted


def test_a_template_from_a_file_replaces_the_bundles(bundle, tmp_path):
    source = FORMATS["opens-thinking"][0]
    (tmp_path / "own.jinja").write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": source, "eos_token": "<eos>"}))
    (tmp_path / "named.json").write_text(json.dumps({"chat_template": [{"name": "default", "template": source}]}))
    for name in ("own.jinja", "tokenizer_config.json", "named.json"):
        llm = LLM(bundle("llama"), chat_template=tmp_path / name)
        done = replay(llm, spelled("hermes", f"Hm.</think>{CALL}<eos>"), tools=TIDE)
        assert (done.reasoning, functions(done)) == ("Hm.", [BREST])
    for name, text, reason in [
        ("a.jinja", "\n{% if %}", "line 2"),
        ("b.jinja", " ", "empty"),
        ("c.json", "{}", "chat_template"),
    ]:
        (tmp_path / name).write_text(text)
        with pytest.raises(QsampleError, match=f"{name}: .*{reason}"):
            LLM(bundle("llama"), chat_template=tmp_path / name)
