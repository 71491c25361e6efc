"""The server's adapters are models of their own."""

import pytest
from fastapi.testclient import TestClient

from qsample import LLM, SamplingParams
from qsample.server.app import make_app
from qsample.server.limits import Limits

MESSAGES = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/v1/completions": ({"prompt": "Hi"}, lambda reply: reply["choices"][0]["text"]),
    "/v1/chat/completions": ({"messages": MESSAGES}, lambda reply: reply["choices"][0]["message"]["content"]),
    "/v1/responses": ({"input": MESSAGES}, lambda reply: reply["output"][0]["content"][0]["text"]),
}
SETTINGS = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def adapted(bundle, adapters):
    return LLM(bundle("llama"), adapters={"sql": adapters["all"], "team/qv": adapters["qv"]}, prefix_cache=False)


@pytest.fixture(scope="module")
def http(adapted):
    with TestClient(make_app(adapted._runner, "tiny", Limits(), None, False), base_url="http://localhost") as client:
        yield client


def test_they_are_listed(http):
    listed = http.get("/v1/models").json()["data"]
    assert [(each["id"], each.get("parent")) for each in listed] == [
        ("tiny", None),
        ("sql", "tiny"),
        ("team/qv", "tiny"),
    ]
    assert http.get("/v1/models/team/qv").json() == listed[2]
    assert http.post("/tokenize", json={"model": "sql", "prompt": "Hi"}).json()["count"] == 2


@pytest.mark.parametrize("route", ROUTES)
def test_a_requests_model_picks_one(http, adapted, route):
    (body, text_of), texts = ROUTES[route], set()
    for fields in ({"model": "tiny"}, {"model": "sql"}, {"model": "tiny", "adapter": "team/qv"}):
        reply = http.post(route, json=body | SETTINGS | fields).json()
        params = SamplingParams(adapter=fields.get("adapter", {"tiny": None}.get(fields["model"], "sql")), **SETTINGS)
        (expected,) = adapted.generate("Hi", params) if "prompt" in body else adapted.chat(MESSAGES, params)
        assert (reply["model"], text_of(reply)) == (fields["model"], expected.text)
        texts.add(expected.text)
    assert len(texts) == 3


@pytest.mark.parametrize(
    ("fields", "status", "param", "reason"),
    [
        ({"model": "sequel"}, 404, "model", "this server has 'tiny', 'sql', 'team/qv'"),
        ({"model": "tiny", "adapter": "/etc"}, 400, "adapter", "has no adapter '/etc'"),
        ({"model": "tiny", "adapter": 5}, 400, "adapter", "must be a name"),
        ({"model": "sql", "adapter": "team/qv"}, 400, "adapter", "model and adapter disagree"),
    ],
)
def test_any_other_is_refused(http, fields, status, param, reason):
    reply = http.post("/v1/completions", json={"prompt": "Hi"} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)
    assert reason in reply.json()["error"]["message"]
