import json
import socket
import sys

import pytest
from click.testing import CliRunner

from qsample.cli import main
from qsample.params import NAMES
from tests.server.load import CHAT, TEXT
from tests.server.process import NAME

JSON = {"Content-Type": "application/json"}
BASE = {TEXT: {"prompt": "a"}, CHAT: {"messages": [{"role": "user", "content": "a"}]}}


def post(server, path, fields, **headers):
    body = json.dumps({"model": NAME, "max_tokens": 2} | BASE[path] | fields)
    return server.http.post(path, content=body, headers=JSON | headers)


def refusal(response):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return response.status_code, error["param"]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


REFUSED = [
    (TEXT, {"model": None}, "model"),
    (CHAT, {"echo": True}, "echo"),
    (TEXT, {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
    (TEXT, {"tools": [{"type": "function"}]}, "tools"),
    (TEXT, {"suffix": "z"}, "suffix"),
    (TEXT, {"best_of": 2}, "best_of"),
    (TEXT, {"temprature": 1}, "temprature"),
    (TEXT, {"temperature": -1}, "temperature"),
    (TEXT, {"temperature": float("nan")}, "temperature"),
    (TEXT, {"metadata": {"a": float("inf")}}, "metadata"),
    (TEXT, {"metadata": nested(64)}, "metadata"),
    (TEXT, {"top_p": 10**400}, "top_p"),
    (TEXT, {"stop": ["\ud800"]}, "stop"),
    (TEXT, {"\ud800": 1}, None),
    (TEXT, {"stream": "yes"}, "stream"),
    (TEXT, {"logit_bias": {"999": 1}}, "logit_bias"),
    (TEXT, {"n": 129}, "n"),
    (TEXT, {"prompt": ["a"] * 65, "n": 2}, "n"),
    (TEXT, {"prompt": ["a"] * 129}, "prompt"),
    (TEXT, {"prompt": "a" * 640}, "prompt"),
    (TEXT, {"prompt": [999]}, "prompt"),
    (TEXT, {"prompt": [[1.5]]}, "prompt"),
    (TEXT, {"prompt": [1, "a"]}, "prompt"),
    (TEXT, {"prompt": []}, "prompt"),
    (TEXT, {"num_beams": 5}, "num_beams"),
    (TEXT, {"regex": "(", "stream": True}, "regex"),
    (TEXT, {"grammar": "root ::= missing", "stream": True}, "grammar"),
    (CHAT, {"grammar": "start: ("}, "grammar"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools[0].name"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"prompt": "a"}, "prompt"),
    (CHAT, {"logprobs": 3}, "logprobs"),
    (CHAT, {"top_logprobs": 3}, "top_logprobs"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"max_completion_tokens": 3}, "max_completion_tokens"),
    (CHAT, {"max_tokens": None, "max_completion_tokens": -1}, "max_completion_tokens"),
    (CHAT, {"messages": [{"role": "function", "content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "data:,"}]}]}, "messages"),
    (CHAT, {"messages": [{"role": "user", "content": None}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "assistant", "content": None, "tool_calls": [{}]}]}, "messages[0].tool_calls[0].id"),
    (CHAT, {"messages": [{"role": "user", "content": "a"}, "b"]}, "messages[1]"),
    (CHAT, {"messages": [{"role": "user", "content": "a" * 640}]}, "messages"),
    (CHAT, {"stream": True, "stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
    (CHAT, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "response_format"),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format"),
    (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "response_format"),
    (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}}, "response_format"),
]


@pytest.mark.parametrize(("path", "fields", "param"), REFUSED, ids=[f"{i}-{r[2]}" for i, r in enumerate(REFUSED)])
def test_a_field_is_refused_by_name(server, path, fields, param):
    assert refusal(post(server, path, fields)) == (400, param)


@pytest.mark.parametrize("path", [TEXT, CHAT])
def test_harmless_fields_and_neutral_values_change_nothing(server, path):
    fields = {"user": "me", "metadata": nested(63), "echo": False, "best_of": 1, "tools": [], "top_p": None}
    fields |= {"response_format": {"type": "text"}, "unheard_of": None, "verbosity": "low"}
    fields |= {"stream_options": {"include_usage": True}, "client_metadata": {"a": "b"}}
    plain, busy = (post(server, path, {"seed": 1} | more).json()["choices"] for more in ({}, fields))
    assert plain == busy


def test_no_value_of_any_field_is_the_servers_fault(server):
    names = [*NAMES, "model", "messages", "stream_options", "response_format", "top_logprobs", "best_of", "tools"]
    assert post(server, CHAT, {"max_completion_tokens": 2}).status_code == 200
    for name in names:
        for value in (True, -1, 2**64 - 1, "", [[]], [{"role": []}], {"type": {}}):
            assert post(server, CHAT, {"max_completion_tokens": 2, name: value}).status_code < 500


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"{", b'{"prompt": "\xff"}', b"[" * 40_000, b'{"n": ' + b"9" * 5000 + b"}"], ids=len
)
def test_a_malformed_body(server, content):
    assert refusal(server.http.post(TEXT, content=content, headers=JSON)) == (400, None)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("size", "status"), [(50_000, 200), (50_001, 413)])
def test_the_size_of_a_body(server, chunked, size, status):
    body = json.dumps({"model": NAME, "prompt": "a", "max_tokens": 1}).ljust(size).encode()
    content = iter([body[:30_000], body[30_000:]]) if chunked else body
    assert server.http.post(TEXT, content=content, headers=JSON).status_code == status


def test_a_web_page_gets_nowhere(server):
    assert post(server, TEXT, {}, **{"Content-Type": "text/plain"}).status_code == 415
    asked = server.http.options(TEXT, headers={"Origin": "http://localhost", "Access-Control-Request-Method": "POST"})
    assert refusal(asked) == (405, None) and "access-control-allow-origin" not in asked.headers
    assert [refusal(server.http.get(path))[0] for path in ("/docs", "/redoc", "/openapi.json")] == [404] * 3


@pytest.mark.parametrize("key", [b"", b"Bearer", b"Bearer sesam", b"Basic sesame", b"Bearer \xe9"])
def test_only_health_is_open_without_the_key(server, key):
    statuses = [server.http.get(p, headers={"Authorization": key}).status_code for p in ("/v1/models", "/metrics")]
    assert [*statuses, post(server, TEXT, {}, Authorization=key).status_code] == [401] * 3
    assert server.http.get("/health", headers={"Authorization": key}).status_code == 200


def failure(*arguments):
    result = CliRunner().invoke(main, ["serve", *map(str, arguments)])
    assert result.exit_code == 1 and result.stderr.count("\n") == 1
    return result.stderr


def test_the_command_fails_in_one_line(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in failure("--model", tmp_path, "--port", taken.getsockname()[1])
    assert str(tmp_path) in failure("--model", tmp_path, "--port", 0)
    assert "API key" in failure("--model", tmp_path, "--api-key", "")
    monkeypatch.delitem(sys.modules, "qsample.server.app")
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert "needs fastapi: install the extra `serve`" in failure("--model", tmp_path)


def test_listening_beyond_loopback_with_no_key_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setattr("qsample.server.listener.is_loopback", lambda _: False)
    arguments = ["serve", "--model", str(tmp_path), "--port", "0"]
    assert "Warning: anyone" in CliRunner().invoke(main, arguments, env={"QSAMPLE_API_KEY": None}).stderr
    assert "Warning" not in CliRunner().invoke(main, arguments, env={"QSAMPLE_API_KEY": "k"}).stderr
