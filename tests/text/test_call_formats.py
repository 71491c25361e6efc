"""Each family's calls, in every spelling that it is known to use, and the prompts that ask for them."""

import json
from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from qsample import LLM, QsampleError, SamplingParams
from qsample.bundle import Bundle, write_manifest
from qsample.bundle.reply_formats import ReasoningFormat, ToolFormat
from qsample.store.recipe import built_in
from tests.text import documents
from tests.text.templates import FORMATS, with_format
from tests.text.test_chat import user
from tests.text.test_schemas import Judge
from tests.text.test_tools import HISTORY, OPEN, Masked, call, functions, replay, short_prompt, shown, spelled, tool

PORT = {"port": {"type": "string"}, "days": {"type": "integer"}}
TIDE = [tool("tide", {"type": "object", "properties": PORT, "required": ["port"]}), tool("tide_now", {})]
BREST = {"name": "tide", "arguments": {"port": "Brest"}}
XML = "<function=tide>\n<parameter=port>\nBrest\n</parameter>\n</function>\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant"


def said(llm_in, name, text, params=None, **keywords):
    """What comes of a model that says this, and then ends. It is the same however the stream is split."""
    ids, keywords = spelled(name, text + "<eos>"), keywords | {"params": replace(params or SamplingParams(), seed=0)}
    done = replay(llm_in(name), ids, **keywords)
    assert replace(replay(llm_in(name), ids, [], **keywords), token_ids=done.token_ids) == done
    return done


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        ("hermes", '<tool_call>{"name":"tide","arguments":{"port":"Brest"}}</tool_call>', 1),
        (
            "hermes",
            '<tool_call>\n{\n  "name": "tide",\n  "arguments": {\n    "port": "Brest"\n  }\n}\n</tool_call>\n',
            1,
        ),
        ("hermes", '<tool_call>\n{"arguments": {"port": "Brest"}, "name": "tide"}\n</tool_call>' * 2, 2),
        ("smollm3", '<tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>', 1),
        ("smollm2", '<tool_call>[\n{"name": "tide", "arguments": {"port": "Brest"}}\n]</tool_call>', 1),
        ("smollm2", "<tool_call>[]</tool_call>", 0),
        ("llama", '\n{"name":"tide","parameters":{"port":"Brest"}}', 1),
        ("llama", '{"name": "tide", "arguments": {"port": "Brest"}}', 1),
        ("llama", '<|python_tag|>{"type": "function", "name": "tide", "parameters": {"port": "Brest"}}', 1),
        ("llama", '{"type": "function", "function": {"name": "tide", "parameters": {"port": "Brest"}}}', 1),
        ("llama", '<function=tide>{"port": "Brest"}</function>', 1),
        ("llama", "[tide(port='Brest')]", 1),
        ("mistral-7b", '[TOOL_CALLS][{"name": "tide", "arguments": {"port": "Brest"}, "id": "abcdefghi"}]', 1),
        ("qwen3.5", f"<tool_call>\n{XML}\n<tool_call>\n{XML}", 2),
        ("qwen3.5", f"{XML}\n<tool_call>\n{XML}", 2),
        ("qwen3.5", "<tool_call><function=tide><parameter=port>Brest</parameter></function></tool_call>", 1),
        ("lfm2", "<|tool_call_start|>[tide(port=\"Brest\"), tide(port = 'Brest')]<|tool_call_end|>", 2),
        ("lfm2", '<|tool_call_start|>[{"name": "tide", "arguments": {"port": "Brest"}}]<|tool_call_end|>', 1),
        ("harmony", '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port":"Brest"}', 1),
        ("harmony", '<|channel|>analysis to=functions.tide code<|message|>\n{"port":"Brest"}', 1),
        ("harmony", ' to=functions.tide<|channel|>commentary<|message|>{"port":"Brest"}', 1),
    ],
)
def test_a_call_in_any_known_spelling_is_a_call(llm_in, name, text, count):
    for choice in ("auto", "required") if count else ("auto",):
        done = said(llm_in, name, text, tools=TIDE, tool_choice=choice)
        assert (functions(done), done.text, done.reasoning) == ([BREST] * count, "", None)
    if count:
        with pytest.raises(Masked):
            said(llm_in, name, text.replace("port", "sport"), tools=TIDE)


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Mira", "age": 30}',
        '{"name": "tide", "age": 30}',
        '{"name": "Mira", "parameters": {}}',
        "[tide] or [a(b)]",
    ],
)
def test_llamas_json_is_text_until_it_is_a_call(llm_in, text):
    done = said(llm_in, "llama", text, tools=TIDE)
    assert (done.text, done.tool_calls, done.finish_reason) == (text, [], "stop")


def test_an_escape_and_the_order_of_keys_change_no_argument(llm_in):
    arguments = r'{"days": 2, "port": "caf\u00e9 \ud83d\ude00"}'
    done = said(
        llm_in, "hermes", f'<tool_call>\n{{"name": "tide", "arguments": {arguments}}}\n</tool_call>', tools=TIDE
    )
    assert functions(done) == [{"name": "tide", "arguments": {"days": 2, "port": "café 😀"}}]
    params = SamplingParams(json_schema=TIDE[0]["function"]["parameters"])
    assert said(llm_in, "hermes", f"\n{arguments}\n", params=params).text == arguments


SPELLERS = {
    "hermes": (documents.Speller, '<tool_call>\n{{"name": "f", "arguments": {}}}\n</tool_call>'),
    "lfm2": (documents.PythonSpeller, "<|tool_call_start|>[f({})]<|tool_call_end|>"),
    "qwen3.5": (documents.XmlSpeller, "<tool_call>\n<function=f>\n{}</function>\n</tool_call>"),
    "gemma4": (documents.GemmaSpeller, "<|tool_call>call:f{}<tool_call|>"),
}


@pytest.mark.parametrize("name", SPELLERS)
def test_a_strict_call_is_admitted_unchanged_if_it_is_valid_and_never_returned_if_not(llm_in, name, seeds=range(25)):
    (speller, envelope), counts = SPELLERS[name], Counter()
    for seed in seeds:
        random = Random(seed)
        schema = documents.object_schema(random, 2)
        judge, prompt = Judge(schema), short_prompt(llm_in(name), user("Hi"), tools=[tool("f", schema, strict=True)])
        for arguments in (documents.random_value(random, schema | {"type": "object"}) for _ in range(5)):
            if not isinstance(arguments, dict):
                continue
            text = envelope.format(speller(random).arguments(arguments))
            try:
                (made,) = functions(replay(llm_in(name), spelled(name, text + "<eos>"), prompt=prompt))
                assert judge.is_valid(made["arguments"]), (seed, schema, text)
            except Masked:
                made = None
            except QsampleError as error:
                assert "no value fits" in str(error) or "leads back" in str(error), (seed, schema)
                break
            # In XML a string that looks like a number is one, wherever a number may be.
            is_plain = name != "qwen3.5" or not any(
                str(each).strip(" \t\n-").isdigit() and isinstance(each, str) for each in arguments.values()
            )
            if judge.is_valid(arguments) and is_plain:
                assert made == {"name": "f", "arguments": arguments}, (seed, schema, text)
            counts[made is not None] += 1
    assert min(counts[True], counts[False]) > 15, counts


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "5", "5"),
        ({"type": "string"}, '\n  {"a": 1}\n', '\n  {"a": 1}\n'),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "integer"]}, "5", 5),
        ({"type": ["string", "integer"]}, "5.5 or so", "5.5 or so"),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({}, "[1, 2]", [1, 2]),
        ({}, "[note] hello", "[note] hello"),
    ],
)
def test_the_schema_says_what_an_xml_value_is(llm_in, schema, written, value):
    text = "<tool_call>\n" + XML.replace("Brest", written)
    done = said(llm_in, "qwen3.5", text, tools=[tool("tide", {"properties": {"port": schema}})])
    assert functions(done) == [{"name": "tide", "arguments": {"port": value}}]


@pytest.mark.parametrize(
    ("text", "keywords", "expected"),
    [
        (f"{ANALYSIS}<|channel|>final<|message|>Four.", {}, ("Look.", "Four.", [])),
        (f"{ANALYSIS}<|channel|>final<|message|>Four.", {"tools": TIDE}, ("Look.", "Four.", [])),
        (f"{ANALYSIS}{ANALYSIS}<|channel|>other<|message|>Four.", {}, ("Look.Look.", "Four.", [])),
        ("<|channel|>final<|message|>Four.", {}, (None, "Four.", [])),
        (f"<|channel|>final<|message|>Four.<|end|><|start|>assistant{ANALYSIS}", {}, (None, "Four.", [])),
        (
            "<|channel|>commentary<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>Four.",
            {},
            (None, "So.\n\nFour.", []),
        ),
        (f"{ANALYSIS}<|channel|>fin", {}, ("Look.", "", [])),
        (
            f"{ANALYSIS}<|channel|>commentary<|message|>A moment.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"port":"Brest"}',
            {"tools": TIDE},
            ("Look.", "A moment.", [BREST]),
        ),
        (
            f"{ANALYSIS}<|channel|>final <|constrain|>json<|message|>4",
            {"tools": TIDE, "params": SamplingParams(json_schema={"type": "integer"})},
            ("Look.", "4", []),
        ),
    ],
)
def test_channels_keep_reasoning_text_and_calls_apart(llm_in, text, keywords, expected):
    done = said(llm_in, "harmony", text, **keywords)
    assert (done.reasoning, done.text, functions(done)) == expected


def test_with_its_tools_hidden_gpt_oss_cannot_imitate_an_earlier_call(llm_in):
    prompt = llm_in("harmony").chat_prompt(HISTORY, tools=OPEN, tool_choice="none")
    assert said(llm_in, "harmony", f"{ANALYSIS}<|channel|>final<|message|>Four.", prompt=prompt).text == "Four."
    with pytest.raises(Masked):
        said(llm_in, "harmony", " to=functions.get", prompt=prompt)


@pytest.mark.parametrize("value", ["\nBrest\n", "Brest\n", "\nBrest", "Brest"])
def test_either_line_break_around_an_xml_string_may_be_left_out(llm_in, value):
    tools = [tool("tide", {"properties": {"port": {"type": "string", "minLength": 5, "maxLength": 5}}})]
    assert functions(said(llm_in, "qwen3.5", XML.replace("\nBrest\n", value), tools=tools)) == [BREST]


def test_results_in_another_order_stay_with_their_own_calls(llm_in):
    text, _ = shown(llm_in("harmony"), [*HISTORY[:2], HISTORY[3], HISTORY[2]], tools=OPEN)
    order = [text.index(part) for part in ("<|message|>{}", "two", '{"a": ', "one")]
    assert order == sorted(order)


def test_a_template_that_takes_one_call_a_message_gets_them_all(llm_in):
    history = [HISTORY[0], HISTORY[1] | {"content": "A moment.", "reasoning": "Look."}, *HISTORY[2:]]
    text, _ = shown(llm_in("harmony"), history, tools=OPEN)
    order = [text.index(part) for part in ("Look.\n\nA moment.", '{"a": ', "one", "<|message|>{}", "two")]
    assert order == sorted(order)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lfm2", '<|tool_call_start|>[get(a="<eos>"), get()]<|tool_call_end|><eos><turn>tool\none<eos>'),
        ("smollm3", '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call><eos><turn>tool\none<eos>'),
        (
            "smollm2",
            '{"name": "get", "arguments": {}}]</tool_call><eos><turn>user\nget returned: one\nget returned: two\n\n',
        ),
    ],
)
def test_calls_that_a_template_would_drop_are_written_in_the_models_format(llm_in, name, expected):
    text, ends = shown(llm_in(name), HISTORY, tools=OPEN[:1])
    assert expected in text and ends == 4  # the <eos> in an argument stays text
    if name == "lfm2":
        assert spelled(name, "<|tool_call_start|>")[0] in llm_in(name).chat_prompt(HISTORY, tools=OPEN)


def test_smollm2_gets_its_own_system_message(llm_in):
    prompt = built_in()["smollm2"].tool_formats[0].prompt.replace("$tools", json.dumps(OPEN))
    assert (
        shown(llm_in("smollm2"), user("Hi"), tools=OPEN)[0]
        == f"<turn>system\n{prompt}<eos><turn>user\nHi<eos><turn>assistant\n"
    )
    instructed = [{"role": "system", "content": "Be brief."}, *user("Hi")]
    assert shown(llm_in("smollm2"), instructed, tools=OPEN)[0].startswith(f"<turn>system\nBe brief.\n\n{prompt}<eos>")


@pytest.mark.parametrize(
    ("name", "second", "more", "may_call"),
    [
        ("smollm2", "Rain", [], False),
        ("generic", "Rain", [], False),
        ("generic", "Sun", [], True),
        ("generic", "Rain", user("Again."), True),
        ("hermes", "Rain", [], True),
    ],
)
def test_a_model_that_repeats_a_call_to_no_end_must_answer(llm_in, name, second, more, may_call):
    messages = user("Hi")
    for identity, result in (("1", "Rain"), ("2", second)):
        messages.append({"role": "assistant", "tool_calls": [call("get", {}, identity)]})
        messages.append({"role": "tool", "tool_call_id": identity, "content": result})
    prompt = llm_in(name).chat_prompt(messages + more, tools=OPEN)
    assert (prompt.turn.tools is not None) == may_call
    assert (prompt != llm_in(name).chat_prompt(messages + more)) == may_call


def with_own(bundle, folder, **formats):
    manifest = Bundle(with_format(bundle("llama"), folder, "generic")).manifest
    write_manifest(folder, replace(manifest, files={}, generation=replace(manifest.generation, **formats)))
    return LLM(folder)


def test_a_users_formats_serve_a_template_that_shows_neither(bundle, tmp_path):
    form = ToolFormat(
        "@$name($arguments)", "@", notation="python", prompt="Use $tools", result="$name: $result", after_results=""
    )
    llm = with_own(bundle, tmp_path / "b", tool_formats=(form,), reasoning_formats=(ReasoningFormat("((", "))"),))
    done = replay(llm, spelled("generic", "((Hm.)) @tide(port='Brest')<eos>"), tools=TIDE)
    assert (done.reasoning, functions(done)) == ("Hm.", [BREST])
    text, _ = shown(llm, HISTORY, tools=OPEN)
    assert f"system\nUse {json.dumps(OPEN)}<eos>" in text and "@get()<eos><turn>user\nget: two<eos>" in text


def test_an_earlier_bundle_does_not_pass_its_familys_format_for_the_users(bundle, tmp_path):
    llama, own = (
        ToolFormat('{"name": "$name", "parameters": $arguments}', '{"name"'),
        ToolFormat("@$name $arguments", "@"),
    )
    for form, example in ((llama, "<tool_call>"), (own, "@NAME {...}")):
        llm = with_own(bundle, tmp_path / example[1:5], tool_formats=(form,), has_only_own_formats=False)
        assert f"like this:\n{example}" in shown(llm, user("Hi"), tools=OPEN)[0]


LOOSE = {
    "uniqueItems": ({"type": "array", "uniqueItems": True}, "[1, 1]", "1"),
    "propertyNames": ({"type": "object", "propertyNames": {"maxLength": 1}}, '{"ab": 1}', "1"),
    "not": ({"type": "integer", "not": {"const": 1}}, "1", "null"),
    "look-ahead": ({"type": "string", "pattern": "^(?!-)[a-z-]+$", "maxLength": 2}, '"-a"', '"abc"'),
    "format": ({"type": "string", "format": "path"}, '"/a"', "1"),
    "oneOf": ({"oneOf": [{"type": "string"}, {"enum": ["a", 1]}]}, '"a"', "2"),
    "malformed": ({"type": "int", "minimum": "0", "maximum": 5, "required": True}, "1", "6"),
    "dangling": ({"type": "string", "$ref": "#/nowhere"}, '"a"', "1"),
    "impossible": ({"type": "string", "enum": [1]}, '"a"', "1"),
}


@pytest.mark.parametrize("case", LOOSE)
def test_a_tool_that_is_not_strict_has_enforced_what_can_be(llm_in, case):
    schema, admitted, refused = LOOSE[case]
    parameters = {"type": "object", "properties": {"x": schema}, "required": ["x"]}
    text = '<tool_call>\n{"name": "f", "arguments": {"x": X}}\n</tool_call>'
    done = said(llm_in, "hermes", text.replace("X", admitted), tools=[*TIDE, tool("f", parameters)])
    assert functions(done) == [{"name": "f", "arguments": {"x": json.loads(admitted)}}]
    with pytest.raises(Masked):
        said(llm_in, "hermes", text.replace("X", refused), tools=[*TIDE, tool("f", parameters, strict=False)])
    with pytest.raises(QsampleError, match="the schema of the tool f is not valid"):
        said(llm_in, "hermes", "", tools=[*TIDE, tool("f", parameters, strict=True)])


def test_a_pattern_that_proves_too_complex_midway_is_dropped_unless_it_is_strict(llm_in):
    parameters = {"properties": {"port": {"type": "string", "pattern": "^([a-z]{1,60} ?){1,600}$"}}}
    text = '<tool_call>\n{"name": "tide", "arguments": {"port": "' + "ab" * 60 + '"}}\n</tool_call>'
    with pytest.raises(QsampleError, match="cannot go on: it is too complex"):
        said(llm_in, "hermes", text, tools=[tool("tide", parameters, strict=True)])
    done = said(llm_in, "hermes", text, tools=[tool("tide", parameters)])
    assert functions(done) == [{"name": "tide", "arguments": {"port": "ab" * 60}}]


def test_a_template_that_fails_on_a_schema_is_shown_its_outline(llm_with):
    shows = "{% for t in tools or [] %}{% for x in t.function.parameters.properties.values() %}"
    shows += "{{ x.description + x.get('default', '') }}{% endfor %}{% endfor %}"
    parameters = {"properties": {"days": {"enum": [1, 2], "default": 1, "description": "How long."}}}
    llm = llm_with(template=shows + FORMATS["hermes"][0])
    assert "How long." in shown(llm, user("Hi"), tools=[tool("tide", parameters)])[0]


def test_a_tool_that_is_too_complex_and_not_strict_keeps_its_names_and_types(llm_in):
    tools = [tool("tide", {"properties": PORT | {"days": {"type": "integer", "multipleOf": 999983}}})]
    text = '<tool_call>\n{"name": "tide", "arguments": {"days": 1}}\n</tool_call>'
    assert functions(said(llm_in, "hermes", text, tools=tools)) == [{"name": "tide", "arguments": {"days": 1}}]
    with pytest.raises(Masked):
        said(llm_in, "hermes", text.replace("1", "null"), tools=tools)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3.5", "system\nA\n\nB\n\nC<eos><turn>user\nHi<eos><turn>user\nHo"),
        ("hermes", "system\nA<eos><turn>developer\nB<eos><turn>user\nHi<eos><turn>system\nC<eos><turn>user\nHo"),
    ],
)
def test_instructions_are_joined_for_a_template_that_takes_one(llm_in, name, expected):
    roles = zip(("system", "developer", "user", "system", "user"), ("A", "B", "Hi", "C", "Ho"), strict=True)
    assert expected in shown(llm_in(name), [{"role": role, "content": text} for role, text in roles])[0]
