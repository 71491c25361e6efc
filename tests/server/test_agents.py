"""Tools, reasoning, the Responses API and scoring, through the official client. The reference is the library."""

import json

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from qsample import LLM, SamplingParams
from tests.server.load import CHAT, TEXT, events
from tests.server.process import NAME, official_client, serving
from tests.server.test_client import HELLO, valid
from tests.text.templates import with_format
from tests.text.test_tools import TOOLS, spelled

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
RESPONSES = "/v1/responses"
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
BEGUN = {"role": "assistant", "content": "<think>"}
EVENTS = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def folder(bundle, tmp_path_factory):
    return with_format(bundle("llama"), tmp_path_factory.mktemp("agents") / "bundle", "qwen3")


@pytest.fixture(scope="module")
def agent(folder):
    with serving(folder, "--threads", 1) as server, official_client(server) as client:
        yield client


@pytest.fixture(scope="module")
def library(folder):
    return LLM(folder)


def called(completion):
    return [(each["id"], each["function"]["name"], each["function"]["arguments"]) for each in completion.tool_calls]


def test_calls_whole_and_streamed(agent, library):
    expected = library.chat(HELLO, SamplingParams(seed=0, n=8, bad_words=["<th"]), tools=TOOLS, tool_choice="required")
    assert max(len(each.tool_calls) for each in expected) > 1
    call = {"model": NAME, "messages": HELLO, "seed": 0, "n": 8, "tools": TOOLS, "tool_choice": "required"}
    call["extra_body"] = {"bad_words": ["<th"]}
    whole = valid(ChatCompletion, agent.chat.completions.create(**call))
    with agent.chat.completions.stream(**call) as stream:
        chunks = [valid(ChatCompletionChunk, event.chunk) for event in stream if event.type == "chunk"]
        gathered = stream.current_completion_snapshot
    assert len(chunks) > 16
    for reply in (whole, gathered):
        for choice, done in zip(reply.choices, expected, strict=True):
            calls = choice.message.tool_calls
            assert [(c.id, c.function.name, json.loads(c.function.arguments)) for c in calls] == called(done)
            assert (choice.finish_reason, choice.message.content or "") == (done.finish_reason, done.text)


def test_reasoning_is_a_field_of_its_own_and_can_be_turned_off(agent, library):
    control = {"continue_final_message": True, "add_generation_prompt": False}
    call = {"model": NAME, "messages": [*HELLO, BEGUN], "seed": 0, "max_tokens": 9, "extra_body": control}
    (expected,) = library.chat([*HELLO, BEGUN], SamplingParams(seed=0, max_tokens=9), continue_final_message=True)
    reply = agent.chat.completions.create(**call)
    assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == (expected.reasoning, "")
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(expected.token_ids)
    deltas = [chunk.choices[0].delta.to_dict() for chunk in agent.chat.completions.create(**call, stream=True)]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == expected.reasoning

    off = len(library.chat_prompt(HELLO, chat_template_kwargs={"enable_thinking": False}))
    for fields in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        usage = agent.chat.completions.create(model=NAME, messages=HELLO, max_tokens=1, extra_body=fields).usage
        assert usage.prompt_tokens == off > len(library.chat_prompt(HELLO))


def whole_and_streamed(client, **call):
    """The response, once its events have been checked against it."""
    whole = valid(Response, client.responses.create(model=NAME, **call))
    seen = [EVENTS.validate_python(each.to_dict()) for each in client.responses.create(model=NAME, stream=True, **call)]
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert (seen[0].type, seen[-1].type) == ("response.created", f"response.{whole.status}")
    items = [event.item for event in seen if event.type == "response.output_item.done"]
    assert items == seen[-1].response.output
    assert [item.to_dict() | {"id": 0} for item in items] == [item.to_dict() | {"id": 0} for item in whole.output]
    for index, item in enumerate(items):
        deltas = [event.delta for event in seen if event.type.endswith(".delta") and event.output_index == index]
        key = {"function_call": "arguments", "custom_tool_call": "input"}.get(item.type)
        assert "".join(deltas) == (getattr(item, key) if key else item.content[0].text)
    return whole


def test_a_response_of_text(agent, library):
    messages = [{"role": "system", "content": "Be brief"}, *HELLO]
    (expected,) = library.chat(messages, SamplingParams(seed=4, max_tokens=12, min_tokens=12, logprobs=0))
    call = {"instructions": "Be brief", "input": "Hello", "max_output_tokens": 12}
    reply = whole_and_streamed(agent, **call, extra_body={"seed": 4, "min_tokens": 12})
    assert (reply.output_text, reply.status) == (expected.text, "incomplete")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (len(library.chat_prompt(messages)), 12)
    scored = agent.responses.create(model=NAME, **call, top_logprobs=1, extra_body={"seed": 4, "min_tokens": 12})
    assert [entry.logprob for entry in scored.output[0].content[0].logprobs] == expected.logprobs


def test_a_response_of_reasoning_or_calls_and_the_turn_after_it(agent, library):
    thought = whole_and_streamed(
        agent, input=[*HELLO, BEGUN], max_output_tokens=5, extra_body={"seed": 0, "continue_final_message": True}
    )
    assert [item.type for item in thought.output] == ["reasoning"]

    choice = {"type": "function", "name": "weather"}
    more = {"seed": 0, "bad_words": ["<th"]}
    reply = whole_and_streamed(agent, input="Hello", tools=FLAT_TOOLS, tool_choice=choice, extra_body=more)
    (done,) = library.chat(HELLO, SamplingParams(**more), tools=TOOLS, tool_choice=choice)
    assert [(item.call_id, item.name, json.loads(item.arguments)) for item in reply.output] == called(done)

    result = {"type": "function_call_output", "call_id": reply.output[0].call_id, "output": "Warm"}
    later = agent.responses.create(
        model=NAME, input=[*HELLO, *thought.output, *reply.output, result], tools=FLAT_TOOLS, max_output_tokens=1
    )
    history = [*HELLO, {"role": "assistant", "tool_calls": done.tool_calls}]
    history.append({"role": "tool", "tool_call_id": result["call_id"], "content": "Warm"})
    assert later.usage.input_tokens == len(library.chat_prompt(history, tools=TOOLS))


def test_a_call_and_then_one_that_is_cut_short_come_in_that_order(agent, library):
    params = SamplingParams(seed=0, n=8, bad_words=["<th"])
    done = max(library.chat(HELLO, params, tools=TOOLS, tool_choice="required"), key=lambda each: len(each.tool_calls))
    call = {"tools": FLAT_TOOLS, "tool_choice": "required", "extra_body": {"seed": done.seed, "bad_words": ["<th"]}}
    (end_of_a_tag,) = spelled("qwen3", ">")
    before_the_last = len(done.token_ids) - 1 - done.token_ids[::-1].index(end_of_a_tag)
    reply = whole_and_streamed(agent, input="Hello", max_output_tokens=before_the_last, **call)
    assert [item.type for item in reply.output] == ["function_call"] * (len(done.tool_calls) - 1) + ["message"]
    assert len(reply.output) > 1


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"input": "a" * 640}, "input"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"n": 2}, "n"),
    ],
)
def test_a_response_refuses_by_name(client, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(model=NAME, input="Hi", extra_body=fields)
    assert caught.value.param == param


def test_no_value_of_a_new_field_is_the_servers_fault(server):
    shared = ["tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "truncate_prompt_tokens"]
    routes = {
        RESPONSES: ({"input": "a", "max_output_tokens": 1}, ["input", "text", "reasoning", "include", "metadata"]),
        CHAT: ({"messages": HELLO, "max_tokens": 1, "tools": TOOLS[1:2]}, ["reasoning_effort"]),
        "/tokenize": ({"messages": HELLO}, ["prompt", "model", "add_special_tokens"]),
        "/detokenize": ({}, ["tokens"]),
    }
    values = [True, -1, 2**64 - 1, "", [[]], [{"type": []}], [{"function": {"name": {}}}], [2**40], {"type": {}}]
    values += [{"type": "function", "function": 1}, {"type": "allowed_tools", "allowed_tools": {"tools": [[]]}}]
    for path, (base, names) in routes.items():
        assert server.http.post(path, json={"model": NAME} | base).status_code == 200
        for name in [*shared, *names]:
            for value in values:
                assert server.http.post(path, json={"model": NAME} | base | {name: value}).status_code < 500


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_with_logprobs_whole_and_streamed(client, llm, max_tokens):
    params = SamplingParams(seed=0, max_tokens=2, logprobs=2, prompt_logprobs=2, choices=["ab"])
    (expected,) = llm.generate("<bos>Hé", params)
    call = {"model": NAME, "prompt": "<bos>Hé", "max_tokens": max_tokens, "echo": True, "logprobs": 2}
    call["extra_body"] = {"choices": ["ab"]}
    (choice,) = client.completions.create(**call).choices
    assert (choice.text, choice.finish_reason) == ("<bos>Hé" + "ab"[:max_tokens], "length")
    assert choice.logprobs.token_logprobs == expected.prompt_logprobs + expected.logprobs[:max_tokens]
    assert choice.logprobs.text_offset == [0, 5, 6, 6, 7, 8][: 4 + max_tokens]
    assert choice.logprobs.top_logprobs[0] is None
    assert max(choice.logprobs.top_logprobs[1].values()) == max(expected.prompt_top_logprobs[1].values())
    chunks = [chunk.choices[0] for chunk in client.completions.create(**call, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [each for chunk in chunks for each in chunk.logprobs.token_logprobs] == choice.logprobs.token_logprobs


def test_echo_alone_and_vllms_prompt_logprobs(client, llm):
    assert client.completions.create(model=NAME, prompt=[2, 70], echo=True, max_tokens=0).choices[0].text == "<bos>c"
    (expected,) = llm.generate([2, 70], SamplingParams(prompt_logprobs=1, max_tokens=1))
    reply = client.completions.create(model=NAME, prompt=[2, 70], max_tokens=1, extra_body={"prompt_logprobs": 1})
    first, second = reply.choices[0].prompt_logprobs
    assert first is None and second["70"]["logprob"] == expected.prompt_logprobs[1]
    assert [second[str(token)]["rank"] for token in expected.prompt_top_logprobs[1]] == [1]


def test_tokenize_and_detokenize(server, llm):
    of_chat = server.http.post("/tokenize", json={"messages": HELLO}).json()
    assert of_chat == {"tokens": llm.chat_prompt(HELLO), "count": 24, "max_model_len": 640, "token_strs": None}
    long = server.http.post(
        "/tokenize", json={"model": NAME, "prompt": "<bos>é" * 400, "return_token_strs": True}
    ).json()
    assert (long["count"], long["token_strs"][0]) == (1200, "<bos>")
    assert server.http.post("/detokenize", json={"tokens": long["tokens"]}).json() == {"prompt": "<bos>é" * 400}
    assert server.http.post("/detokenize", json={"tokens": [999]}).json()["error"]["param"] == "tokens"


def test_usage_counts_cached_tokens_and_can_be_in_every_chunk(server, client):
    prompt = "Only this test has this prompt."
    first, second = (client.completions.create(model=NAME, prompt=prompt, max_tokens=1).usage for _ in range(2))
    assert [usage.prompt_tokens_details.cached_tokens for usage in (first, second)] == [0, len(prompt) - 1]

    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"model": NAME, "messages": HELLO, "stream": True, "stream_options": options, "choices": ["abcd"]}
    counts = [chunk["usage"]["completion_tokens"] for chunk in events(server.http.post(CHAT, json=body).content)]
    assert counts == sorted(counts) and (counts[0], counts[-2:]) == (0, [5, 5])


def test_a_truncated_prompt_keeps_its_end(server, llm):
    def ask(most):
        body = {"model": NAME, "prompt": "a" * 700 + "end", "truncate_prompt_tokens": most, "seed": 0}
        return server.http.post(TEXT, json=body).json()

    assert ask(3)["choices"][0]["text"] == llm.generate("end", SamplingParams(seed=0, max_tokens=16))[0].text
    assert ask(-1)["usage"]["prompt_tokens"] == 640 - 16
    assert ask(0)["error"]["param"] == "truncate_prompt_tokens"
