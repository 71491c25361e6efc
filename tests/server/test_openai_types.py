"""Every request that the `openai` package's types can describe is served, or refused for a reason in the manual."""

import functools
import re
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal, Required, TypedDict, Union, get_args, get_origin

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from typing_extensions import get_type_hints, is_typeddict

from qsample.bundle import Bundle
from qsample.runtime.preparation import Preparation
from qsample.server import unsupported
from qsample.server.errors import ApiError
from qsample.server.generation import ENDPOINTS
from tests.server.load import CHAT
from tests.server.process import NAME
from tests.text.templates import with_format

RESPONSES = "/v1/responses"
MANUAL = (Path(__file__).parents[2] / "docs/guide/server.md").read_text(encoding="utf-8")
HI = {"role": "user", "content": "Hi"}
TOOL = {"type": "function", "name": "a"}
SAMPLES = {str: "a", int: 1, float: 0.5, object: {}}
# The fields whose type alone does not say what is valid. Any model's name but the server's gets a 404.
BY_NAME = {"model": [NAME], "logit_bias": [{"1": 1}], "top_logprobs": [0]}
ROUTES = {CHAT: CompletionCreateParamsStreaming, RESPONSES: ResponseCreateParamsStreaming}


@functools.cache
def values_of(kind, field=None):
    """Values of a type, the plainest first. Together they use each field, each member of a union and each literal."""
    origin, arguments = get_origin(kind), get_args(kind)
    if field in BY_NAME:
        return BY_NAME[field]
    if is_typeddict(kind):
        fields = get_type_hints(kind, include_extras=True)
        values = {name: values_of(each, name) for name, each in fields.items()}
        plainest = {name: values[name][0] for name, each in fields.items() if get_origin(each) is Required}
        varied = (plainest | {name: value} for name in fields for value in values[name])
        return [plainest, *(each for each in varied if each != plainest)]
    if origin in (Required, Annotated):
        return values_of(arguments[0], field)
    if origin is Literal:
        return list(arguments)
    if origin in (Union, types.UnionType):
        return [value for each in arguments if each is not types.NoneType for value in values_of(each, field)]
    if origin is dict:
        return [TOOL if field == "tools" else {}]
    if origin is not None:  # a list, by one of its several names
        return [[value] for value in values_of(arguments[0], field)]
    return [False, True] if kind is bool else [SAMPLES[kind]]


def requests_of(kind):
    for fields in values_of(kind):
        body = {"model": NAME} | ({"tools": [TOOL]} if "tool_choice" in fields else {}) | fields
        name = "messages" if "messages" in body else "input"
        given = body.get(name, [])
        yield body | {name: [HI, *given] if isinstance(given, list) else given}


def name_at(param, body):
    """What an error's `param` points at: a field by its name, or an object by its type or role."""
    *steps, last = re.findall(r"[^.\[\]]+", param)
    holder = functools.reduce(lambda inner, step: inner[int(step) if step.isdigit() else step], steps, body)
    return holder.get(last, "item_reference") if last in ("type", "role") else last  # a reference needs no type


def is_listed(name, reason):
    return any(f"| {reason} |".lower() in row.lower() and f"`{name}`" in row for row in MANUAL.splitlines())


def is_explained(param, message, body):
    name, (subject, _, reason) = name_at(param, body), message.partition(" is not supported: ")
    return name in subject and reason in list(unsupported.Reason) and is_listed(name, reason)


@pytest.fixture(scope="module")
def preparation(bundle, tmp_path_factory):
    """Of a model that reasons and has its own form of calls."""
    return Preparation(Bundle(with_format(bundle("llama"), tmp_path_factory.mktemp("types") / "bundle", "qwen3")))


def walk(preparation, route, kind):
    """The requests that are served, those that are refused as they should be, and the faults."""
    served, refused, faults = [], [], []
    for body in requests_of(kind):
        try:
            request = ENDPOINTS[route][0].read(body)
            request.encode(preparation, 640)
        except ApiError as error:
            if is_explained(error.param, error.message, body):
                refused.append(body)
            else:
                faults.append(error.message)
            continue
        served.append(body)
        # A function's unknown fields are not refused but shown to the model, so look for those too.
        shown = {key for tool in request.toolbox.functions() for key in tool["function"]}
        faults += [f"{key} is shown to the model" for key in shown - {"name", "description", "parameters", "strict"}]
    return served, refused, faults


@pytest.mark.parametrize(("route", "at_least"), [(CHAT, 100), (RESPONSES, 250)])
def test_each_request_is_served_or_refused_by_name(preparation, server, route, at_least):
    served, refused, faults = walk(preparation, route, ROUTES[route])
    assert faults == []
    assert len(served) > at_least and len(refused) > 50
    for body in served[:: len(served) // 8]:
        asks_to_reason = "effort" in str(body) and "none" not in str(body)  # which this server's model cannot
        reply = server.http.post(route, json=body | {"max_tokens": 1})
        assert reply.status_code == (400 if asks_to_reason else 200), reply.text
    for body in refused[:: len(refused) // 8]:
        error = server.http.post(route, json=body).json()["error"]
        assert is_explained(error["param"], error["message"], body)


def test_the_walk_finds_what_a_later_package_adds(preparation):
    class Function(TypedDict, total=False):
        name: Required[str]
        type: Required[Literal["function", "oracle"]]
        price: int

    class Later(TypedDict, total=False):
        mood: str
        truncation: Literal["auto", "middle"]
        tools: Iterable[Function]

    faults = walk(preparation, RESPONSES, Later)[2]
    assert all(new in fault for new, fault in zip(["mood", "middle", "oracle", "price"], faults, strict=True))


def test_the_manual_lists_every_refusal():
    tables = [table for name, table in vars(unsupported).items() if name.endswith("_FIELDS")]
    pairs = [*unsupported.TYPES.items(), *((name, each.reason) for table in tables for name, each in table.items())]
    assert [name for name, reason in pairs if not is_listed(name, reason)] == []
    assert [reason for reason in unsupported.Reason if reason.lower() not in MANUAL.lower()] == []
