"""The official client against a real server. The reference is the library, called directly."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from qsample import SamplingParams
from tests.server.load import CHAT, events
from tests.server.process import NAME

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's word for /completions
HELLO = [{"role": "user", "content": "Hello"}]


def valid(kind, reply):
    """The client builds its objects without checking them."""
    return kind.model_validate(reply.to_dict(), strict=True)


def test_models(client):
    assert [valid(Model, model).id for model in client.models.list()] == [NAME] == [client.models.retrieve(NAME).id]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("org/other")
    with pytest.raises(openai.NotFoundError) as caught:
        client.completions.create(model="other", prompt="a")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


@pytest.mark.parametrize("prompt", ["Hi", [70, 71], ["Hi", "You there"], [[70, 71], [72]]], ids=str)
def test_completions_whole_and_streamed(client, llm, prompt):
    expected = llm.generate(prompt, SamplingParams(seed=3, n=2, max_tokens=16))
    call = {"model": NAME, "prompt": prompt, "seed": 3, "n": 2}
    whole = valid(Completion, client.completions.create(**call))
    assert [(c.index, c.text, c.finish_reason) for c in whole.choices] == [
        (index, done.text, done.finish_reason) for index, done in enumerate(expected)
    ]
    assert whole.usage.completion_tokens == sum(len(done.token_ids) for done in expected)
    assert whole.usage.prompt_tokens == (sum(map(len, prompt)) if len(expected) == 4 else 2)

    *chunks, last = client.completions.create(**call, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.text for each in own) == choice.text
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]


def test_a_chunk_is_ascii_and_has_only_the_keys_that_apply(server):
    body = {"model": NAME, "messages": HELLO, "choices": ["\u2028"], "stream": True}
    content = server.http.post(CHAT, json=body).content
    assert content.isascii() and b"\\u2028" in content
    chunks = events(content)
    assert {frozenset(chunk) for chunk in chunks} == {frozenset(["id", "object", "created", "model", "choices"])}
    assert [list(chunk["choices"][0]["delta"]) for chunk in chunks[:2]] == [["role", "content"], ["content"]]
    *chunks, _ = events(server.http.post(CHAT, json=body | {"stream_options": {"include_usage": True}}).content)
    assert {chunk["usage"] for chunk in chunks} == {None}


def test_chat_whole_and_streamed(client, llm):
    plain = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "a\nb"}]
    (expected,) = llm.chat(plain, SamplingParams(seed=1, max_tokens=40))
    parts = [{"type": "text", "text": text} for text in "ab"]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    call = {"model": NAME, "messages": messages, "seed": 1, "max_completion_tokens": 40}
    whole = valid(ChatCompletion, client.chat.completions.create(**call))
    assert (whole.choices[0].message.content, whole.usage.prompt_tokens) == (expected.text, len(llm.chat_prompt(plain)))

    chunks = [valid(ChatCompletionChunk, chunk) for chunk in client.chat.completions.create(**call, stream=True)]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert chunks[-1].choices[0].finish_reason == expected.finish_reason
    assert len({chunk.id for chunk in chunks}) == 1

    again = [*messages, whole.choices[0].message.model_dump(), *HELLO]  # with all of its null fields
    assert client.chat.completions.create(**call | {"messages": again}).usage.prompt_tokens > whole.usage.prompt_tokens


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.5, "top_k": 5, "top_p": 0.9, "min_p": 0.05},
        {"presence_penalty": -2, "frequency_penalty": -1, "repetition_penalty": 1.3},
        {"logit_bias": {"1": 100}, "min_tokens": 3},
        {"logit_bias": {"1": 100}, "ignore_eos": True},
        {"logit_bias": {"70": 100}, "stop_token_ids": [70]},
        {"regex": "abc[d-f]{4}", "stop": ["c"]},
        {"choices": ["yes", "no"], "bad_words": ["y"]},
        {"grammar": 'root ::= "(" root ")" | [a-c]'},
        {"num_beams": 3, "n": 2, "length_penalty": 0.5, "no_repeat_ngram_size": 2},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_sampling_fields_have_the_librarys_names(client, llm, fields):
    common = {"seed": 5, "max_tokens": 12}
    expected = [done.text for done in llm.generate("Go", SamplingParams(**common, **fields))]
    assert expected != [llm.generate("Go", SamplingParams(**common))[0].text]
    reply = client.completions.create(model=NAME, prompt="Go", **common, extra_body=fields)
    assert [choice.text for choice in reply.choices] == expected


def test_logprobs_in_the_chat_shape(client, llm):
    (expected,) = llm.chat(HELLO, SamplingParams(seed=2, max_tokens=40, logprobs=3, suppress_tokens=[0, 1, 2, 3]))
    call = {"model": NAME, "messages": HELLO, "seed": 2, "max_tokens": 40, "logprobs": True, "top_logprobs": 3}
    call["extra_body"] = {"suppress_tokens": [0, 1, 2, 3]}
    content = valid(ChatCompletion, client.chat.completions.create(**call)).choices[0].logprobs.content
    assert [entry.logprob for entry in content] == pytest.approx(expected.logprobs, abs=1e-4)
    assert [top.logprob for top in content[0].top_logprobs] == pytest.approx(
        list(expected.top_logprobs[0].values()), abs=1e-4
    )
    assert b"".join(bytes(entry.bytes) for entry in content).decode(errors="replace") == expected.text
    assert (
        {entry.token for entry in content if entry.bytes[0] > 127}
        == {f"bytes:\\x{entry.bytes[0]:x}" for entry in content if entry.bytes[0] > 127}
        != set()
    )

    _, *chunks = client.chat.completions.create(**call, stream=True)
    streamed = [entry for chunk in chunks for entry in valid(ChatCompletionChunk, chunk).choices[0].logprobs.content]
    assert [entry.bytes for entry in streamed] == [entry.bytes for entry in content]


def test_logprobs_in_the_completions_shape(client):
    reply = client.completions.create(model=NAME, prompt="Go", logprobs=2, extra_body={"choices": ["aéb"]})
    logprobs = valid(Completion, reply).choices[0].logprobs
    assert logprobs.tokens == ["a", "bytes:\\xc3", "bytes:\\xa9", "b", "<eos>"]
    assert logprobs.text_offset == [2, 3, 3, 4, 5]
    for token, logprob, top in zip(logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, strict=True):
        assert top[token] == logprob < 0 and len(top) in (2, 3)


def test_response_format(client):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    wrapper = {"name": "answer", "strict": True, "schema": schema | {"additionalProperties": False}}

    def answer(response_format, **more):
        reply = client.chat.completions.create(model=NAME, messages=HELLO, response_format=response_format, **more)
        return reply.choices[0].message.content

    assert json.loads(answer({"type": "json_schema", "json_schema": wrapper})) in ({"ok": True}, {"ok": False})
    closing_brace = 4 + ord("}") - ord("!")
    assert json.loads(answer({"type": "json_object"}, logit_bias={str(closing_brace): 100})) == {}


def test_a_seeded_reply_is_the_same_alone_and_among_fifty_others(client):
    def ask(seed):
        prompt = f"Tale {seed} " * (1 + seed % 3)
        reply = client.completions.create(model=NAME, prompt=prompt, seed=seed, extra_body={"min_tokens": 24})
        return reply.choices[0].text

    alone = ask(25)
    with ThreadPoolExecutor(51) as pool:
        together = list(pool.map(ask, range(51)))
    assert together[25] == alone and len(set(together)) == 51
