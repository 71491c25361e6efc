"""The official client's helpers, unchanged, against a real model."""

from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.server.process import NAME, official_client, serving

ASKED = [{"role": "user", "content": "What is the weather in Paris?"}]


class Weather(BaseModel):
    """Gives the weather in a city."""

    city: str = Field(max_length=20)
    unit: Literal["celsius", "fahrenheit"]


@pytest.fixture(scope="module")
def real(smollm2):
    with serving(smollm2, "--threads", 1) as server, official_client(server) as client:
        yield client


def test_a_tool_and_then_parse_over_several_turns(real):
    messages, common = list(ASKED), {"model": NAME, "temperature": 0, "tools": [openai.pydantic_function_tool(Weather)]}
    message = real.chat.completions.parse(messages=messages, tool_choice="required", **common).choices[0].message
    assert message.tool_calls[0].function.parsed_arguments.city == "Paris"
    messages += [message, *({"role": "tool", "tool_call_id": c.id, "content": "Sunny"} for c in message.tool_calls)]
    usages = []
    for city in ("Rome", "Oslo"):
        messages.append({"role": "user", "content": f"And in {city}?"})
        reply = real.chat.completions.parse(messages=messages, response_format=Weather, tool_choice="none", **common)
        assert isinstance(reply.choices[0].message.parsed, Weather)
        messages.append(reply.choices[0].message)
        usages.append(reply.usage)
    assert usages[1].prompt_tokens_details.cached_tokens >= usages[0].prompt_tokens


def test_responses(real):
    common = {"model": NAME, "temperature": 0, "max_output_tokens": 60}
    with real.responses.stream(input="What is the capital of France?", **common) as stream:
        assert "Paris" in stream.get_final_response().output_text
    assert isinstance(real.responses.parse(input=ASKED, text_format=Weather, **common).output_parsed, Weather)

    common["tools"] = [openai.pydantic_function_tool(Weather)]
    reply = real.responses.parse(input=ASKED, tool_choice="required", parallel_tool_calls=False, **common)
    (call,) = reply.output
    assert call.parsed_arguments.city == "Paris"
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    assert real.responses.create(input=[*ASKED, call, result], tool_choice="none", **common).output_text
