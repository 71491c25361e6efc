"""Tool calls: what a template writes is read back, and what a model with random weights writes is valid."""

import functools
import json
import re
from collections import Counter

import jsonschema
import pytest
import tokenizers
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

import qsample
from qsample import QsampleError, SamplingParams
from qsample.text.chat import ChatOptions
from qsample.text.reply import Piece
from qsample.text.tool_history import ASK_FOR_THE_ANSWER, GENERIC
from tests.text.templates import FORMATS, WRITERS, tokenizer_of
from tests.text.test_chat import JSON, user
from tests.text.test_grammars import SCHEMAS

SHORT = {"type": "string", "maxLength": 5}
POINT = {"type": "object", "properties": {"x": {"type": "integer", "minimum": -5, "maximum": 99}}, "required": ["x"]}
BOUNDED = {
    "weather": {"properties": {"city": SHORT, "unit": {"enum": ["C", "F", None]}}, "required": ["city"]},
    "weather.now": {"properties": {}},
    "draw": {
        "$defs": {"point": POINT | {"additionalProperties": False}},
        "properties": {"path": {"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1, "maxItems": 2}},
        "required": ["path"],
    },
    "flag": {
        "properties": {
            "a b": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
            "code": {"type": "string", "pattern": "^[A-Z]{2}\\d$"},
            "pair": {"type": "array", "prefixItems": [{"const": "<eos>"}, SHORT], "items": False},
        },
        "required": ["code"],
    },
}
EVERY_KIND = {"Text": 'a "b"\n\\ é}])</tool_call>, x:1', "list": [1, -2.5, True, {"deep": [""]}], "none": None}


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "description": "d", "parameters": parameters, **more}}


TOOLS = [tool(name, {"type": "object"} | schema) for name, schema in BOUNDED.items()]
OPEN = [tool("get", {"type": "object"}), tool("get_more", {"type": "object"})]


def call(name, arguments, identity="a1b2c3d4e"):
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def functions(completion):
    return [each["function"] for each in completion.tool_calls]


def check_calls(completion, tools=TOOLS):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    for function in functions(completion):
        jsonschema.Draft202012Validator(schemas[function["name"]] | {"additionalProperties": False}).validate(
            function["arguments"]
        )
    return [function["name"] for function in functions(completion)]


def as_written(name, message):
    """The tokens that a model has learnt for this message: by transformers, from its template."""
    core = tokenizers.Tokenizer.from_str(tokenizer_of(name))
    template = WRITERS.get(name, FORMATS[name][0])
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", chat_template=template)
    text = theirs.apply_chat_template([message], tokenize=False).partition("assistant")[2]
    return core.encode(text.removeprefix("\n")).ids


class Masked(Exception):
    """The mask forbids a token."""


def short_prompt(llm, messages, **keywords):
    """A prompt less its start, since instructions about tools would fill the tiny model's context."""
    prompt = llm.chat_prompt(messages, **keywords)
    del prompt[:-40]
    return prompt


def replay(llm, ids, cuts=None, params=None, prompt=None, **keywords):
    """What comes of a reply that has these tokens, which its masks must allow, if it is read at `cuts`."""
    (job,) = llm._runner.jobs(prompt or short_prompt(llm, user("Hi"), **keywords), params or SamplingParams(seed=0))
    request, pieces = job.request, []
    if request.failure:
        raise request.failure
    request.max_length = len(request.tokens) + len(ids)
    for count, token in enumerate(ids, 1):
        if cuts is None and request.constraints and not request.constraints.masks(request.tokens, [])[0][token]:
            raise Masked(llm._runner.preparation.tokenizer.decode(ids[:count], skip_special_tokens=False))
        request.append(token)
        if cuts is None or count in cuts or request.finish_reason:
            pieces.append(job.text.advance())
        if request.finish_reason:
            break
    assert sum(pieces, Piece()) == job.text.whole
    return request.completion(job.text.whole)


@functools.cache
def core_of(name):
    return tokenizers.Tokenizer.from_str(tokenizer_of(name))


def spelled(name, text):
    return core_of(name).encode(text, add_special_tokens=False).ids


THOUGHTS = {"qwen3": "<think>\n{}\n</think>\n\n", "opens-thinking": "{}\n</think>\n", "ministral": "[THINK]{}[/THINK]"}
THOUGHTS["gemma4"] = "<|channel>thought\n{}\n<channel|>"
THOUGHTS["qwen3.5"] = THOUGHTS["qwen3"]
ONE_CALL = ("llama", "harmony")


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_round_trips_however_it_is_split(llm_in, name):
    calls = [call("get_more", EVERY_KIND), call("get", {})][: 1 if name in ONE_CALL else 2]
    text, reasoning = "" if name in ONE_CALL else "Let me see <tool", "So <tool_call> é" if name in THOUGHTS else None
    ids = as_written(name, {"role": "assistant", "content": text, "tool_calls": calls})
    ids = spelled(name, THOUGHTS.get(name, "").format(reasoning)) + ids
    done = replay(llm_in(name), ids, tools=OPEN)
    assert (done.reasoning, done.text, done.finish_reason) == (reasoning, text, "tool_calls")
    assert functions(done) == [each["function"] for each in calls]
    assert len({each["id"] for each in done.tool_calls}) == len(calls)
    prompt = short_prompt(llm_in(name), user("Hi"), tools=OPEN)
    for cut in range(0, len(ids), 3):
        assert replay(llm_in(name), ids, [cut], prompt=prompt) == done


def terse(name, **values):
    """Parameters with which a model with random weights seldom pads a call, and so ends it soon."""
    return SamplingParams(seed=0, logit_bias=dict.fromkeys(spelled(name, " \t\r\n\\"), -4), **values)


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"opens-thinking", "smollm3", "lfm2", "mistral-nemo"}))
def test_a_model_with_random_weights_writes_valid_calls(llm_in, name):
    llm = llm_in(name)
    prompt = short_prompt(llm, user("Hi"), tools=TOOLS, tool_choice="required")
    done = llm.generate(prompt, terse(name, n=12, thinking_token_budget=2))
    finished = [each for each in done if each.finish_reason != "length"]
    assert len(finished) > 4 and {each.finish_reason for each in finished} == {"tool_calls"}
    assert name == "harmony" or {each.text for each in finished} == {""}
    assert len({called for each in done for called in check_calls(each)}) > 1


@pytest.mark.parametrize(
    ("choice", "names", "most"),
    [
        ({"type": "function", "function": {"name": "draw"}}, {"draw"}, 1),
        ({"type": "function", "name": "flag"}, {"flag"}, 1),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[2:]}}, {"draw", "flag"}, None),
    ],
)
def test_tool_choice_narrows_the_calls(llm_in, choice, names, most):
    done = llm_in("hermes").chat(user("Hi"), terse("hermes", n=16), tools=TOOLS, tool_choice=choice)
    called = list(map(check_calls, done))
    assert {name for each in called for name in each} == names
    assert max(map(len, called)) == most or (most is None and max(map(len, called)) > 1)


def test_two_hundred_required_tool_calls_validate(llm_in):
    llm, keywords = llm_in("generic"), {"tool_choice": "required", "parallel_tool_calls": False}
    choices = (TOOLS, TOOLS[:1], TOOLS[2:3], TOOLS[3:])
    prompts = [short_prompt(llm, user("Do something."), tools=tools, **keywords) for tools in choices]
    done = llm.generate(prompts, terse("generic", n=50))
    assert [(each.finish_reason, len(check_calls(each))) for each in done] == [("tool_calls", 1)] * 200
    assert len({str(each.tool_calls[0]["function"]) for each in done}) > 60


def test_without_parallel_calls_there_is_one(llm_in):
    keywords = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    assert {len(each.tool_calls) for each in llm_in("hermes").chat(user("Hi"), terse("hermes", n=16), **keywords)} == {
        1
    }


@pytest.mark.parametrize(("name", "count"), [("generic", 1), ("hermes", 2)])
def test_a_repeated_call_ends_a_reply_in_the_generic_form_only(llm_in, name, count):
    ids = as_written(name, {"role": "assistant", "content": "", "tool_calls": [call("get", {})] * 2})
    done = replay(llm_in(name), ids[: -1 if name == "generic" else None], tools=OPEN[:1])
    assert (len(done.tool_calls), done.text, done.finish_reason) == (count, "", "tool_calls")


def test_none_is_a_plain_chat(llm_in):
    llm = llm_in("hermes")
    assert llm.chat_prompt(user("Hi"), tools=TOOLS, tool_choice="none") == llm.chat_prompt(user("Hi"))


@pytest.mark.parametrize(
    ("name", "opening"),
    [("hermes", "Well <tool_call>"), ("llama", '{"name": "draw", "parameters":'), ("llama", "<|python_tag|>")],
)
def test_once_a_call_begins_it_is_constrained(llm_in, name, opening):
    replay(llm_in(name), spelled(name, opening), tools=TOOLS)
    with pytest.raises(Masked):
        replay(llm_in(name), spelled(name, opening + "x"), tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "text"), [("hermes", "a <tool_cal> b \n"), ("llama", 'See {"name": 1}'), ("llama", '{"nam": 1}')]
)
def test_text_that_is_no_call_is_free_and_whole(llm_in, name, text):
    for cuts in (None, [], [3]):
        done = replay(llm_in(name), spelled(name, text + "<eos>"), cuts, tools=TOOLS)
        assert (done.text, done.tool_calls, done.finish_reason) == (text, [], "stop")


@pytest.mark.parametrize(("end", "stop"), [("", None), ("ther", "the")], ids=["length", "stop"])
def test_a_call_that_is_cut_short_is_text_and_says_length(llm_in, end, stop):
    begun = '<tool_call>\n{"name": "wea'
    done = replay(llm_in("hermes"), spelled("hermes", begun + end), params=SamplingParams(stop=stop), tools=TOOLS)
    assert (done.finish_reason, done.tool_calls, done.text) == ("length", [], begun)


def test_a_schema_takes_the_place_of_text_beside_tools(llm_in):
    params = SamplingParams(n=32, seed=0, json_schema={"const": {"say": "<tool_call>"}})
    done = llm_in("hermes").chat(user("Hi"), params, tools=TOOLS[:1], parallel_tool_calls=False)
    outcomes = {(each.text and json.loads(each.text)["say"], len(each.tool_calls)) for each in done}
    assert outcomes == {("<tool_call>", 0), ("", 1)}
    with pytest.raises(QsampleError, match="one of the two"):
        llm_in("llama").chat(user("Hi"), params, tools=TOOLS)


HISTORY = [
    *user("Hi"),
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [call("get", '{"a": "\\u003ceos>"}', "call_1"), call("get", "")],
    },
    {"role": "tool", "tool_call_id": "call_1", "content": "one"},
    {"role": "tool", "tool_call_id": "a1b2c3d4e", "content": "two"},
]


def shown(llm, *arguments, **keywords):
    ids = llm.chat_prompt(*arguments, **keywords)
    return llm._runner.preparation.tokenizer.decode(ids, skip_special_tokens=False), ids.count(1)


def test_a_history_in_openais_form_reaches_the_template_in_its_own(llm_in):
    text, ends = shown(llm_in("mistral-nemo"), HISTORY, tools=OPEN)
    assert re.search(r'{"a": "<eos>"}, "id": "\w{9}"}, {"name": "get", "arguments": {}, "id": "a1b2c3d4e"}]', text)
    assert "<turn>toolget\none" in text and ends == 4


def test_the_generic_form(llm_in):
    text, ends = shown(llm_in("generic"), HISTORY, tools=OPEN[:1])
    assert '"name": "get", "description": "d"' in text.partition("Hi")[0] and ends == 3
    assert text.partition("Hi<eos>")[2] == (
        '<turn>assistant\n<tool_call>\n{"name": "get", "arguments": {"a": "<eos>"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call><eos>'
        f"<turn>user\nget returned: one\nget returned: two{GENERIC.after_results}<eos><turn>assistant\n"
    )
    without_tools = 'Hi\n\nget for {"a": "<eos>"} returned: one\n\nget for {} returned: two\n\n'
    assert shown(llm_in("generic"), HISTORY)[0].endswith(f"{without_tools}{ASK_FOR_THE_ANSWER}<eos><turn>assistant\n")


def test_a_recipe_declares_a_format_and_the_bundle_keeps_it(checkpoint, tmp_path):
    (tmp_path / "r.toml").write_text('[[tool_formats]]\ncall = "@$name $arguments"\nopening = "@"\n')
    folder = qsample.export(checkpoint("scripted"), tmp_path / "b", recipe=tmp_path / "r.toml", target="portable")
    (form,) = json.loads((folder / "qsample.json").read_text())["generation"]["tool_formats"]
    assert (form["call"], form["between"]) == ("@$name $arguments", None)
    assert (
        qsample.LLM(folder)._runner.preparation.chat.encode(user("Hi"), ChatOptions(OPEN)).turn.tool_format.opening
        == "@"
    )
    for wrong, reason in [('call = "x"\nopening = "x"', r"must hold \$name"), ("cal = 1", "did you mean 'call'")]:
        (tmp_path / "r.toml").write_text(f"[[tool_formats]]\n{wrong}")
        with pytest.raises(QsampleError, match=reason):
            qsample.export(checkpoint("scripted"), tmp_path / "c", recipe=tmp_path / "r.toml")


@pytest.mark.parametrize(
    ("keywords", "field"),
    [
        ({"tools": [print]}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [tool("a b", {})]}, "tools"),
        ({"tools": [tool("a", {"type": "array"})]}, "tools"),
        ({"tools": OPEN * 2}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": OPEN, "tool_choice": "get"}, "tool_choice"),
        ({"tools": OPEN, "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"tools": OPEN, "params": SamplingParams(regex="a")}, "regex"),
        ({"tools": OPEN, "params": SamplingParams(num_beams=2)}, "num_beams"),
        ({"tools": OPEN, "params": SamplingParams(ignore_eos=True)}, "ignore_eos"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ],
)
def test_refusals_name_their_field(llm_in, keywords, field):
    with pytest.raises(QsampleError) as caught:
        llm_in("hermes").chat(user("Hi"), **keywords)
    assert caught.value.field == field


@pytest.mark.parametrize("name", ["hermes", "gemma4"])
def test_a_strict_schema_that_cannot_be_enforced_names_its_tool(llm_in, name):
    unique = tool("tag", {"properties": {"tags": {"type": "array", "uniqueItems": True}}}, strict=True)
    (done,) = llm_in(name).chat(user("Hi"), tools=[*TOOLS, unique])
    assert done.finish_reason == "error" and "the tool tag" in done.error and "uniqueItems" in done.error


def test_any_strict_schema_is_refused_or_enforced(llm_in):
    names, enforced = ["hermes", "gemma4", "function-gemma"], Counter()
    params = terse("gemma4", max_tokens=120, suppress_tokens=spelled("gemma4", "<|channel>"))

    @settings(max_examples=60)
    @given(name=st.sampled_from(names), schema=SCHEMAS | JSON)
    @example(name="function-gemma", schema={"type": "boolean"})  # its random calls seldom end in time
    def check(name, schema):
        tools = [tool("f", {"properties": {"a": schema}, "required": ["a"]}, strict=True)]
        (done,) = llm_in(name).chat(user("Hi"), params, tools=tools, tool_choice={"type": "function", "name": "f"})
        if done.finish_reason not in ("error", "length"):
            assert check_calls(done, tools) == ["f"]
            enforced[name] += 1

    check()
    assert enforced.keys() == set(names), "a format made no call, so nothing was checked"
