"""What real clients send, and whether the server knows that it cannot serve."""

import json

import pydantic
import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st

from qsample.params import NAMES
from qsample.runtime.runner import Runner
from qsample.server import health
from qsample.server.app import make_app
from qsample.server.limits import Limits
from tests.runtime.test_isolation import raising
from tests.server.process import NAME
from tests.text.test_chat import JSON
from tests.text.test_grammars import CHAIN, PATTERNS, SCHEMAS
from tests.text.tokenizers_of_each_kind import core_of, with_tokenizer

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]


def in_process(folder):
    runner = Runner(folder, slots=2, threads=1)
    return runner, TestClient(make_app(runner, NAME, Limits(), None, loopback=False))


@pytest.fixture(scope="module")
def http(bundle):
    with in_process(bundle("llama"))[1] as client:
        yield client


def test_a_parsed_reply_can_be_sent_back(client):
    class Answer(pydantic.BaseModel):
        ok: bool

    message = client.chat.completions.parse(model=NAME, messages=HI, response_format=Answer).choices[0].message
    replies = [
        client.chat.completions.create(model=NAME, messages=[*HI, said, *HI], seed=1, max_tokens=4, stop="")
        for said in (message, message.model_dump(), {"role": "assistant", "content": message.content})
    ]
    assert len({(reply.usage.prompt_tokens, reply.choices[0].message.content) for reply in replies}) == 1


def test_no_tokens_may_be_asked_for(client):
    reply = client.completions.create(model=NAME, prompt="Hi", max_tokens=0, n=2, logprobs=1)
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [("", "length")] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2, 0)
    chunks = client.chat.completions.create(model=NAME, messages=HI, max_completion_tokens=0, stream=True)
    assert [chunk.choices[0].finish_reason for chunk in chunks][-1] == "length"


def test_a_piece_keeps_its_own_value_beside_the_byte_that_reads_the_same(bundle, tmp_path):
    runner, http = in_process(with_tokenizer(bundle("llama"), tmp_path / "bundle", "sentencepiece"))
    piece, byte = map(core_of("sentencepiece").token_to_id, ["a", "<0x61>"])
    run = runner.worker.engine.batch.run

    def with_both_among_the_best(*given, **named):
        outputs = run(*given, **named)
        outputs["top_ids"][..., :2], outputs["top_logprobs"][..., :2] = (piece, byte), (-0.25, -0.5)
        return outputs

    runner.worker.engine.batch.run = with_both_among_the_best
    body = {"model": NAME, "prompt": "a", "max_tokens": 1, "logprobs": 2, "logit_bias": {"1": 100}}
    (top,) = http.post(TEXT, json=body).json()["choices"][0]["logprobs"]["top_logprobs"]
    assert (top["a"], top["bytes:\\x61"]) == (-0.25, -0.5)


def test_health_follows_the_engine(bundle, monkeypatch):
    runner, http = in_process(bundle("llama"))
    with monkeypatch.context() as patch:
        patch.setattr(runner.worker.engine.batch, "run", raising(RuntimeError("gone")))
        assert http.post(TEXT, json={"model": NAME, "prompt": "a"}).status_code == 500
        assert http.get("/health").status_code == 503
    while thread := runner.worker._thread:
        thread.join()
    assert http.get("/health").status_code == 200
    while thread := runner.worker._thread:
        thread.join()
    runner.worker.step_began = -health.STUCK
    assert "in one step for over" in http.get("/health").text


def test_an_endless_template_fails_its_own_requests(bundle, tmp_path):
    endless = "{% for i in range(100000) %}{% for j in range(100000) %}{% endfor %}{% endfor %}"
    http = in_process(with_tokenizer(bundle("llama"), tmp_path / "bundle", template=endless))[1]
    assert "needs more than" in http.post(CHAT, json={"model": NAME, "messages": HI}).json()["error"]["message"]
    assert (http.post(TEXT, json={"model": NAME, "prompt": "a"}).status_code, http.get("/health").status_code) == (
        200,
        200,
    )


@pytest.mark.parametrize(
    "fields", [{"json_schema": CHAIN}, {"regex": "a?" * 30000}, {"prompt": "a " * 500_000}], ids=range(3)
)
def test_an_input_past_a_limit_gets_a_400(http, fields):
    error = http.post(TEXT, json={"model": NAME, "prompt": "a"} | fields).json()["error"]
    assert (error["type"], [error["param"]]) == ("invalid_request_error", list(fields))


def test_no_body_gets_a_5xx(http):
    names, statuses = st.sampled_from([*NAMES, "prompt", "messages", "stream"]), set()

    @settings(max_examples=300)
    @given(
        st.sampled_from([(TEXT, {"prompt": "a"}), (CHAT, {"messages": HI})]),
        st.dictionaries(names, JSON | SCHEMAS | PATTERNS, max_size=2),
    )
    def check(route, fields):
        body = json.dumps({"model": NAME, "max_tokens": 3} | route[1] | fields)
        status = http.post(route[0], content=body, headers={"Content-Type": "application/json"}).status_code
        assert status in (200, 400)
        statuses.add(status)

    check()
    assert statuses == {200, 400}
