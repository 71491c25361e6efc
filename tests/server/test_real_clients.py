"""What agent frameworks send: fields that change nothing, namespaces, custom tools and long conversations."""

import json
import re

import openai
import pytest
from openai.types.chat import ChatCompletion

from qsample.bundle import Bundle
from qsample.runtime.preparation import Preparation
from qsample.server.responses_request import ResponsesRequest
from qsample.text.reply import Call
from tests.server.process import NAME
from tests.server.test_agents import whole_and_streamed
from tests.server.test_client import HELLO, valid
from tests.text.templates import FORMATS

CODE = r'^"[a-c]\d\n$'  # with characters that JSON escapes
NOTE = {"type": "custom", "name": "note", "format": {"type": "grammar", "syntax": "regex", "definition": CODE}}
TIDE = {"type": "function", "name": "tide"}


def namespace(name, *tools, description=""):
    return {"type": "namespace", "name": name, "description": description, "tools": list(tools)}


def said(role, text):
    return {"role": role, "content": text}


def call(identity, name="tide", **more):
    return {"type": "function_call", "call_id": identity, "name": name, "arguments": "{}", **more}


def result(identity, output="Low", **more):
    return {"type": "function_call_output", "call_id": identity, "output": output, **more}


def thought(text):
    return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}


@pytest.fixture
def seen(llm, monkeypatch):
    """Encodes a Responses request, and returns the messages and options that the library had for its prompt."""
    preparation = llm._runner.preparation
    encode = preparation.chat.encode

    def recording(messages, options):
        prompt = encode(messages, options)
        prompt.given = messages, options
        return prompt

    monkeypatch.setattr(preparation.chat, "encode", recording)
    return lambda **fields: ResponsesRequest.read({"model": NAME} | fields).encode(preparation, 640)[0].given


def test_fields_that_change_nothing(client):
    def ask(items, **fields):
        reply = client.responses.create(model=NAME, input=items, max_output_tokens=6, extra_body={"seed": 0} | fields)
        return reply.usage.input_tokens, reply.output_text

    busy = [
        {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "sealed"},
        said("user", "Hi") | {"internal_chat_message_metadata_passthrough": {"turn_id": "1"}},
        said("assistant", [{"type": "refusal", "refusal": "No"}]) | {"phase": "commentary"},
        call("1", caller={"type": "direct"}),
        result("1", name="tide", caller={"type": "direct"}),
    ]
    fields = {"client_metadata": {"a": "b"}, "reasoning": {"context": "all_turns"}, "text": {"verbosity": "low"}}
    fields |= {"truncation": "auto", "stream_options": {"reasoning_summary_delivery": "sequential"}}
    assert ask(busy, **fields) == ask([said("user", "Hi"), said("assistant", "No"), call("1"), result("1")])


def test_a_chats_refusal_is_what_the_assistant_said(server, llm):
    expected = llm.chat_prompt([*HELLO, said("assistant", "No"), *HELLO])
    for message in (
        {"role": "assistant", "content": None, "refusal": "No", "provider_specific_fields": {"refusal": None}},
        said("assistant", [{"type": "refusal", "refusal": "No"}]),
    ):
        assert server.http.post("/tokenize", json={"messages": [*HELLO, message, *HELLO]}).json()["tokens"] == expected


@pytest.mark.parametrize(
    ("tools", "name", "expected"),
    [
        ([namespace("sea", TIDE)], "tide", ("function_call", "sea", "tide")),
        ([TIDE, namespace("sea", TIDE)], "sea.tide", ("function_call", "sea", "tide")),
        ([TIDE, namespace("sea", TIDE)], "tide", ("function_call", None, "tide")),
        ([NOTE], "note", ("custom_tool_call", None, "note")),
        ([namespace("sea", NOTE)], "note", ("custom_tool_call", "sea", "note")),
    ],
)
def test_a_response_calls_a_tool_and_takes_the_call_back(client, tools, name, expected):
    choice = {"type": "custom" if name == "note" else "function", "name": name}
    reply = whole_and_streamed(client, input="Hi", tools=tools, tool_choice=choice, extra_body={"seed": 0})
    (item,) = reply.output
    assert (item.type, item.namespace, item.name) == expected
    assert re.fullmatch(CODE, item.input) if name == "note" else json.loads(item.arguments) == {}

    answer = {"type": f"{item.type}_output", "call_id": item.call_id, "output": "Done"}
    dumped = reply.model_dump(include={"tools", "text", "tool_choice", "truncation"})
    counts = {
        client.responses.create(
            model=NAME, input=[*HELLO, sent, answer], max_output_tokens=0, **fields
        ).usage.input_tokens
        for sent, fields in [(item, {"tools": tools, "tool_choice": choice}), (item.model_dump(), dumped)]
    }
    assert len(counts) == 1


def test_a_chat_calls_a_custom_tool_and_takes_the_call_back(client, server, llm):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": CODE}}
    fields = {"tools": [{"type": "custom", "custom": {"name": "note", "format": grammar}}], "seed": 0}
    fields["tool_choice"] = {"type": "custom", "custom": {"name": "note"}}
    (choice,) = valid(ChatCompletion, client.chat.completions.create(model=NAME, messages=HELLO, **fields)).choices
    (made,) = choice.message.tool_calls
    assert (choice.finish_reason, made.type, made.custom.name) == ("tool_calls", "custom", "note")
    assert re.fullmatch(CODE, made.custom.input)
    chunks = client.chat.completions.create(model=NAME, messages=HELLO, stream=True, **fields)
    streamed = [each.to_dict() for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ()]
    assert streamed == [made.to_dict() | {"index": 0}]

    as_function = {"id": made.id, "function": {"name": "note", "arguments": {"input": made.custom.input}}}
    sent = server.http.post("/tokenize", json={"messages": [*HELLO, choice.message.model_dump()]}).json()
    assert sent["tokens"] == llm.chat_prompt([*HELLO, {"role": "assistant", "tool_calls": [as_function]}])


def test_a_dumped_format_can_be_sent_back(client):
    text = {"format": {"type": "json_schema", "name": "one", "schema": {"const": 1}}}
    dumped = client.responses.create(model=NAME, input="Hi", text=text).text.model_dump()
    assert client.responses.create(model=NAME, input="Hi", extra_body={"text": dumped}).output_text == "1"


def test_the_model_sees_plain_functions_with_distinct_names(seen):
    lark = NOTE | {"format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}}
    tools = [TIDE | {"strict": True}, TIDE | {"name": "a_b_tide", "strict": False}]
    tools += [namespace("a.b", TIDE, lark, description="Coasts.")]
    added = {"type": "additional_tools", "role": "developer", "tools": [namespace("c", TIDE)]}
    history = [call("1", namespace="a.b"), call("2"), call("3", namespace="gone"), call("4", "old", namespace="gone")]
    history.append({"type": "custom_tool_call", "call_id": "5", "name": "note", "input": "a"})
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "a.b"}, TIDE]}
    (_, reply), options = seen(input=[added, *HELLO, *history], tools=tools, tool_choice=allowed)

    functions = [tool["function"] for tool in options.tools]
    assert [each["name"] for each in functions] == ["tide", "a_b_tide", "a_b_tide_2", "note", "c_tide"]
    assert [each.get("strict") for each in functions] == [True, False, None, None, None]
    assert ["Coasts." in each["description"] for each in functions] == [False, False, True, False, False]
    assert 'start: "a"' in functions[3]["description"]
    assert [each["name"] for each in options.tool_choice["tools"]] == ["a_b_tide_2", "note", "tide"]
    called = [each["function"] for each in reply["tool_calls"]]
    assert [each["name"] for each in called] == ["a_b_tide_2", "tide", "gone_tide", "old", "note"]
    assert called[-1]["arguments"] == {"input": "a"}


@pytest.mark.parametrize(("arguments", "text"), [('{"input": "\\ud800"}', "?"), ('{"x": 1}', '{"x": 1}')])
def test_a_custom_call_of_an_odd_form_is_still_text(arguments, text):
    toolbox = ResponsesRequest.read({"model": NAME, "tools": [NOTE]}).toolbox
    assert toolbox.for_caller(Call("1", "note", arguments)).text == text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [namespace("a", TIDE), namespace("b", TIDE)], "tool_choice": TIDE}, "tool_choice"),
        ({"tools": [namespace("a", TIDE)], "tool_choice": TIDE | {"namespace": "b"}}, "tool_choice"),
        ({"tools": [namespace("a", TIDE, TIDE)]}, "tools"),
        ({"tools": [namespace("a", *(TIDE | {"name": f"t{number}"} for number in range(129)))]}, "tools"),
        ({"tools": [namespace("a", TIDE, TIDE | {"name": "a b"})]}, "tools[0].tools[1].name"),
        ({"tools": [namespace("a", namespace("b"))]}, "tools[0].tools[0].type"),
        ({"tools": [NOTE | {"format": {"type": "grammar", "syntax": "lark"}}]}, "tools[0].format.definition"),
        ({"input": [call("1", namspace="a")]}, "input[0].namspace"),
        ({"input": []}, "input"),
        ({"input": "a" * 640, "truncation": "auto"}, "input"),
    ],
)
def test_bad_input_is_named(client, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(model=NAME, input="Hi", extra_body=fields)
    assert caught.value.param == param


def test_the_context_of_reasoning_says_which_turns_keep_it(seen):
    items = [*HELLO, thought("Then"), said("assistant", "Hi"), *HELLO, thought("Now"), call("1"), result("1")]
    for context, kept in [("all_turns", ["Then", "Now"]), ("current_turn", ["Now"])]:
        messages, _ = seen(input=items, reasoning={"context": context})
        assert [each["reasoning"] for each in messages if "reasoning" in each] == kept


def test_an_update_replaces_the_requests_settings():
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    items = [update | {"text": {"format": {"type": "json_object"}}}, *HELLO, update | {"reasoning": {"effort": "none"}}]
    request = ResponsesRequest.read({"model": NAME, "input": items, "reasoning": {"effort": "high"}})
    assert (request.reasoning.effort, request.params.json_schema) == ("none", {"type": "object"})


def test_truncation_drops_the_fewest_turns_that_leave_room_for_the_reply(client, llm):
    system = [said("system", "Be brief")]
    turns = [said(role, f"{number} " * 20) for number in range(99) for role in ("user", "assistant")][:-1]
    fields = {"model": NAME, "instructions": "Be brief", "input": turns, "max_output_tokens": 100}
    with pytest.raises(openai.BadRequestError, match="must fit in the context"):
        client.responses.create(**fields)
    lengths = [len(llm.chat_prompt(system + turns[-count:])) for count in range(1, 12, 2)]
    reply = client.responses.create(**fields, truncation="auto", extra_body={"choices": ["a"]})
    assert reply.usage.input_tokens == max(length for length in lengths if length <= 540) < lengths[-1]


def test_truncation_keeps_instructions_and_each_results_call(seen):
    def kept(*items):
        messages, _ = seen(input=list(items), truncation="auto", max_output_tokens=1)
        return [each.get("tool_call_id") or each["content"][:4] or each["tool_calls"][0]["id"] for each in messages]

    long, rules, task = "x" * 600, said("developer", "Rule"), said("user", "Task")
    steps = [call("a"), result("a", long), call("b"), result("b"), call("c"), result("c")]
    assert kept(said("user", "Old"), rules, task, *steps) == ["Rule", "Task", "b", "b", "c", "c"]
    interrupted = [said("user", long), call("a"), said("user", "Wait"), result("a"), said("assistant", "Low")]
    assert kept(*interrupted, task) == ["Task"]


def test_only_a_strict_tool_fails_a_request_for_its_schema(client):
    tags = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    fields = {"model": NAME, "input": "Hi", "max_output_tokens": 2}
    assert client.responses.create(tools=[TIDE | {"parameters": tags, "strict": False}], **fields).status != "failed"
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        client.responses.create(tools=[TIDE | {"parameters": tags, "strict": True}], **fields)


def test_instructions_and_a_developers_message_reach_a_template_that_takes_one(bundle):
    preparation = Preparation(Bundle(bundle("llama")), FORMATS["qwen3.5"][0])
    fields = {"model": NAME, "instructions": "Be brief.", "input": [said("developer", "Read only."), *HELLO]}
    (prompt,) = ResponsesRequest.read(fields).encode(preparation, 640)
    assert "system\nBe brief.\n\nRead only.user" in preparation.tokenizer.decode(prompt)
