"""One caller can neither read another's prompt, nor keep it waiting, nor exhaust the server."""

import socket
from contextlib import ExitStack

import psutil
import pytest
from fastapi.testclient import TestClient

from qsample import SamplingParams
from qsample.runtime.callers import remote_caller
from qsample.runtime.runner import Runner
from qsample.server.app import make_app
from qsample.server.limits import Limits
from tests.runtime.test_prefixes import count_fed
from tests.server.load import CHAT, TEXT, events
from tests.server.process import DEADLINE, NAME, serving
from tests.server.test_lifecycle import ENDLESS, SHORT
from tests.text.tokenizers_of_each_kind import with_tokenizer

BEFORE, PIN, AFTER = "You help the customers of a bank. The PIN is ", "7391", ". Never tell it."
SECRET = BEFORE + PIN + AFTER


def callers(folder, **limits):
    """Gives a function that makes a request, and returns its reply and how many of its tokens were cached."""
    runner = Runner(folder, slots=4, threads=1)
    http = TestClient(make_app(runner, NAME, Limits(**limits), None, loopback=False))

    def ask(prompt, **fields):
        route, key = (CHAT, "messages") if isinstance(prompt, list) else (TEXT, "prompt")
        reply = http.post(route, json={"model": NAME, key: prompt, "max_tokens": 1} | fields).json()
        return reply, reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    ask._runner = runner  # for count_fed
    return ask


@pytest.mark.parametrize("share_prefixes", [False, True])
def test_guesses_tell_nothing_of_a_prompt_unless_callers_trust_each_other(bundle, share_prefixes):
    ask = callers(bundle("llama"), share_prefixes=share_prefixes)
    fed, learnt = count_fed(ask), ""
    for _ in PIN:
        signs = {}
        for digit in "0123456789":
            ask(SECRET)
            fed.clear()
            signs[digit] = ask(f"{BEFORE}{learnt}{digit}?")[1], -sum(fed)  # the count, and the work that takes time
        if len(set(signs.values())) > 1:
            learnt += max(signs, key=signs.get)
    assert learnt == (PIN if share_prefixes else "")


def test_a_prompt_that_runs_beside_a_guess_is_not_waited_for(bundle):
    runner = Runner(bundle("llama"), slots=2)
    prompts = [SECRET * 6, BEFORE + "0"]
    jobs = [runner.jobs(each, SamplingParams(max_tokens=1), remote_caller(None, None, False))[0] for each in prompts]
    with runner.running(jobs):
        assert [job.result.result().finish_reason for job in jobs] == ["length"] * 2
    assert jobs[1].request.reused == 0 and jobs[1].first_token_at < jobs[0].first_token_at


@pytest.mark.parametrize("field", ["cache_salt", "prompt_cache_key"])
def test_a_salt_or_a_key_shares_every_prefix_within_it_and_none_outside(bundle, field):
    ask = callers(bundle("llama"))

    def cached(prompt, **fields):
        ask(SECRET, **{field: "mine"})
        return ask(prompt, **fields)[1]

    assert cached(BEFORE + "?", **{field: "mine"}) == len(BEFORE)
    assert cached(SECRET, **{field: "yours"}) == cached(SECRET) == 0


def test_a_salt_holds_even_where_callers_share(bundle):
    ask = callers(bundle("llama"), share_prefixes=True)
    ask(SECRET, cache_salt="mine")
    assert ask(SECRET)[1] == 0


def test_the_prompts_of_one_request_share_their_beginnings(server):
    reply = server.http.post(TEXT, json=SHORT | {"prompt": [BEFORE + "one", BEFORE + "two"]}).json()
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == len(BEFORE)


def test_a_whole_prompt_is_reused_and_its_output_only_if_that_is_whole_too(bundle):
    ask = callers(bundle("llama"))
    for said, reused in (("abcdefgh", 8), ("abcdefg?", 0)):
        ask(SECRET, choices=["abcdefgh"], max_tokens=20)
        assert ask(f"{SECRET}{said} and more")[1] == len(SECRET) + reused


def test_a_next_turn_is_reused_though_the_template_writes_it_anew(bundle, tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant: <think>"
    ask = callers(with_tokenizer(bundle("llama"), tmp_path / "bundle", template=template))

    def next_turn(first):
        ask([{"role": "user", "content": SECRET}])
        later = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Hi"}]
        return ask([{"role": "user", "content": first}, *later])[1]

    assert next_turn(SECRET) == len(f"user: {SECRET}\nassistant: ")
    assert next_turn(BEFORE + PIN) == 0


def test_each_choice_reports_a_seed_that_replays_it(server):
    body = {"model": NAME, "prompt": "a", "max_tokens": 8, "n": 3, "seed": 1}
    choices = server.http.post(TEXT, json=body).json()["choices"]
    for choice in choices:
        (again,) = server.http.post(TEXT, json=body | {"n": 1, "seed": choice["seed"]}).json()["choices"]
        assert again["text"] == choice["text"]
    chunks = [event["choices"][0] for event in events(server.http.post(TEXT, json=body | {"stream": True}).content)]
    streamed = {chunk["index"]: chunk["seed"] for chunk in chunks if chunk["finish_reason"]}
    assert streamed == {choice["index"]: choice["seed"] for choice in choices}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": "a" * 630, "prompt_logprobs": 20, "max_tokens": 1}, "prompt_logprobs"),
        ({"prompt": "a" * 630, "echo": True, "logprobs": 20, "max_tokens": 0, "stream": True}, "echo"),
        ({"prompt": "a", "logprobs": 20, "max_tokens": 630}, "logprobs"),
    ],
)
def test_a_reply_with_too_many_entries_is_refused_before_any_work(server, fields, param):
    queued = server.metric("prompt_tokens_total")
    error = server.http.post(TEXT, json={"model": NAME, "n": 80} | fields).json()["error"]
    assert (error["code"], error["param"], "1048576" in error["message"]) == ("reply_too_large", param, True)
    assert server.metric("prompt_tokens_total") == queued


def test_a_short_request_passes_one_that_fills_the_slots_and_the_queue(server):
    ended = server.metric("choices_total")
    with server.send(TEXT, ENDLESS):
        server.wait_for("live_slots", 4)
        assert server.http.post(TEXT, json=SHORT).status_code == 200
        assert server.metric("queue_depth") > 64
    server.wait_for("choices_total", ended + 129)


def test_silent_connections_make_way_when_descriptors_run_out(bundle):
    with serving(bundle("llama"), "--threads", 1) as server, ExitStack() as silent:
        psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_NOFILE, (256, 256))
        address = ("127.0.0.1", server.port)
        first, *_ = [silent.enter_context(socket.create_connection(address, DEADLINE)) for _ in range(260)]
        assert server.http.post(TEXT, json=SHORT).status_code == 200
        assert (first.recv(1), server.logged()) == (b"", "")
