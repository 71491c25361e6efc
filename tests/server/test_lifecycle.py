"""Callers who leave, stall, crowd in or fail, and the server's own end."""

import asyncio
import signal
import socket
from dataclasses import replace

import pytest
import uvicorn
from fastapi import FastAPI
from fastapi.testclient import TestClient
from uvicorn.server import ServerState

from qsample.runtime.runner import Runner
from qsample.server import connection
from qsample.server.app import make_app
from qsample.server.guard import Guard
from qsample.server.limits import Limits
from tests.checkpoints import PIECES
from tests.server import load
from tests.server.load import CHAT, TEXT
from tests.server.process import DEADLINE, NAME, serving

ENDLESS = {"prompt": "a", "n": 128, "max_tokens": 639, "ignore_eos": True}  # fills the slots and the queue
SHORT = {"model": NAME, "prompt": "b", "max_tokens": 1}


def read_all(caller):
    return b"".join(iter(lambda: caller.recv(1 << 16), b""))


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_its_caller_leaves(server, stream):
    ended, cancelled = server.metric("choices_total"), server.metric("choices_total", finish_reason="cancelled")
    with server.send(TEXT, ENDLESS | {"stream": stream}):
        server.wait_for("live_slots", 4)
        assert server.metric("queue_depth") > 64
        refused = server.http.post(TEXT, json=SHORT | {"n": 64})
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    server.wait_for("choices_total", ended + 128)
    assert server.metric("choices_total", finish_reason="cancelled") > cancelled + 64
    assert server.metric("live_slots") == server.metric("queue_depth") == 0
    assert server.http.post(TEXT, json=SHORT | {"n": 64}).status_code == 200


def test_a_caller_who_does_not_read_holds_nobody_up(server):
    """Some 600 kB of reply, which is several times what the sockets between the two will hold."""
    ended = server.metric("choices_total")
    body = {"messages": [{"role": "user", "content": "a"}], "n": 4, "max_tokens": 120, "ignore_eos": True}
    with server.send(CHAT, body | {"stream": True, "logprobs": True, "top_logprobs": 20}) as slow:
        server.wait_for("choices_total", ended + 4)
        assert server.http.post(TEXT, json=SHORT | {"n": 128}).status_code == 200  # it keeps no place in the queue
        choices = [event["choices"][0] for event in load.events(read_all(slow))]
    assert sum(len(choice["logprobs"]["content"]) for choice in choices if choice["logprobs"]) == 4 * 120


def test_a_caller_who_never_reads_is_dropped(monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE", 0.01)

    async def run():
        dropped = asyncio.Event()

        async def app(_scope, receive, send):
            await receive()
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": bytes(1 << 23), "more_body": True})
            await receive()
            dropped.set()

        protocol = connection.Connection(uvicorn.Config(app, log_config=None, ws="none"), ServerState(), {})
        ours, theirs = socket.socketpair()
        with theirs:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, ours)
            theirs.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            await asyncio.wait_for(dropped.wait(), DEADLINE)

    asyncio.run(run())


@pytest.mark.parametrize(
    "sent",
    [b"", b"GET / HT", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"],
    ids=["nothing", "half a request", "a request"],
)
def test_a_connection_that_falls_silent_times_out_but_not_while_it_is_answered(monkeypatch, sent):
    monkeypatch.setattr(connection, "HEAD_SECONDS", 0.01)

    async def app(_scope, _receive, send):
        await asyncio.sleep(0.05)
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    async def run():
        config = uvicorn.Config(app, log_config=None, ws="none", timeout_keep_alive=2 * DEADLINE)
        protocol = connection.Connection(config, ServerState(), {})
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.settimeout(DEADLINE)
            theirs.sendall(sent)
            await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, ours)
            return await asyncio.to_thread(read_all, theirs)

    assert asyncio.run(run()).startswith(b"HTTP/1.1 200") == sent.endswith(b"\n")


def test_a_short_load_run(server, llm):
    counts = load.soak(server, llm, clients=20, seconds=1.5)
    assert [outcome for outcome in counts if outcome.startswith("FAILED")] == []


def test_metrics_count_requests_and_tokens(server):
    names = ["requests_total", "prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count"]
    before = list(map(server.metric, names))
    server.http.post(TEXT, json=SHORT | {"prompt": "abcde", "n": 3, "ignore_eos": True})
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [1, 5, 3, 3]


def test_sigterm_lets_running_and_waiting_requests_finish(bundle):
    with serving(bundle("llama"), "--slots", 2, "--threads", 1) as server:
        body = {"prompt": "a secret", "n": 4, "max_tokens": 200, "ignore_eos": True, "stream": True}
        assert server.http.post(TEXT, json={"model": NAME, "prompt": ["a secret", 1]}).status_code == 400
        with server.send(TEXT, body | {"stream_options": {"include_usage": True}}) as caller:
            first = caller.recv(16)
            server.process.send_signal(signal.SIGTERM)
            assert load.events(first + read_all(caller))[-1]["usage"]["completion_tokens"] == 800
        assert server.process.wait(DEADLINE) == 0
        assert (server.logged(), server.process.stdout.read()) == ("", b"")


@pytest.fixture(scope="module")
def runner(bundle):
    return Runner(bundle("scripted"), slots=2, threads=1)


@pytest.fixture
def scripted(runner):
    """In this process, with no key."""
    with TestClient(make_app(runner, NAME, Limits(max_queue=2), None, True), base_url="http://localhost") as client:
        yield client


def ask(client, piece, **fields):
    return client.post(TEXT, json={"model": NAME, "prompt": [PIECES.index(piece)]} | fields)


def test_a_failing_request_fails_alone(scripted):
    poisoned = ask(scripted, "C")
    assert (poisoned.status_code, poisoned.json()["error"]["type"]) == (500, "server_error")
    assert ask(scripted, "C", stream=True).text.startswith('data: {"error":{"message":"the logits hold NaN')
    assert ask(scripted, "A", suppress_tokens=list(range(len(PIECES)))).status_code == 400
    assert ask(scripted, "A").json()["choices"][0]["text"] == "five"


def test_the_server_outlives_a_failure_of_the_back_end(scripted, runner, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(runner.worker.engine.batch, "run", lambda *_, **__: 1 / 0)
        assert "the back end failed" in ask(scripted, "A").json()["error"]["message"]
    assert ask(scripted, "A").json()["choices"][0]["text"] == "five"


def test_a_stream_holds_back_stop_strings_and_parts_of_characters(scripted):
    assert load.texts(ask(scripted, "B", stream=True, stop="END").content, stream=True) == ["x "]
    choices = [event["choices"][0] for event in load.events(ask(scripted, "F", stream=True, logprobs=0).content)]
    assert "".join(choice["text"] for choice in choices) == "€!"
    tokens = [token for choice in choices for token in choice["logprobs"]["tokens"]]
    assert tokens == ["bytes:\\xe2", "bytes:\\x82", "bytes:\\xac", "!", "<eos>"]


def test_what_the_server_could_never_do_is_a_400(scripted, runner, monkeypatch):
    assert (ask(scripted, "A", n=4).status_code, ask(scripted, "A", n=5).status_code) == (200, 400)
    options = replace(runner.manifest.options, max_top_k=4)
    monkeypatch.setattr(runner.preparation, "manifest", replace(runner.manifest, options=options))
    assert ask(scripted, "A", top_k=5).json()["error"]["param"] == "top_k"
    assert ask(scripted, "A", top_k=4).status_code == 200


def test_a_name_pointed_at_loopback_is_refused_without_a_key(scripted):
    hosts = {"localhost:1": 200, "127.0.0.1": 200, "[::1]:80": 200, "page.invalid": 403, "[": 403}
    assert {host: scripted.get("/v1/models", headers={"Host": host}).status_code for host in hosts} == hosts


def test_an_unexpected_error_is_logged_without_its_message(capsys):
    app = FastAPI()
    app.add_middleware(Guard, api_key=None, loopback=False)
    app.get("/{word}")(lambda word: int(word))
    assert TestClient(app).get("/secret").json()["error"]["type"] == "server_error"
    log = capsys.readouterr().err
    assert "ValueError" in log and "secret" not in log
