"""Reads a request's body within the limits, and parses it into a JSON object that is safe to pass on."""

import asyncio
import json
import math
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import Request

from qsample.server.errors import ApiError
from qsample.server.limits import MAX_NESTING, PATIENCE

_TOO_DEEP = f"the body is nested more than {MAX_NESTING} deep"


def check_type(request: Request, wanted: str) -> None:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != wanted:
        raise ApiError(415, f"Content-Type must be {wanted}")


async def chunks(request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    too_large = ApiError(413, f"the body is over the limit of {limit} bytes", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    stream, deadline = request.stream(), asyncio.get_running_loop().time() + PATIENCE
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                chunk = await anext(stream, None)
        except TimeoutError:
            raise ApiError(408, f"the body took over {PATIENCE} seconds", headers={"Connection": "close"}) from None
        if chunk is None:
            return
        if (limit := limit - len(chunk)) < 0:
            raise too_large
        yield chunk


async def read(request: Request, limit: int) -> bytearray:
    # A web page can post other types to any address. For this one its browser asks first, and is never told yes.
    check_type(request, "application/json")
    return bytearray().join([chunk async for chunk in chunks(request, limit)])


def parse(data: bytearray) -> dict[str, Any]:
    try:
        body = json.loads(data.decode())
    except UnicodeDecodeError as error:
        raise ApiError(400, f"the body is not valid UTF-8 at byte {error.start + 1}") from None
    except json.JSONDecodeError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    except ValueError:  # Python's limit on digits
        raise ApiError(400, "the body holds an integer of more than 64 bits") from None
    except RecursionError:
        raise ApiError(400, _TOO_DEEP) from None
    if not isinstance(body, dict):
        raise ApiError(400, "the body must be a JSON object")
    for name, value in body.items():
        _check(name, None, 1)
        _check(value, name, 2)
    return body


def _check(value: Any, field: str | None, depth: int) -> None:
    """Refuse the values that Python's JSON parser accepts and the libraries that read them later do not."""
    if isinstance(value, list | dict):
        if depth > MAX_NESTING:
            raise ApiError(400, _TOO_DEEP, field)
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check(item, field, depth + 1)
    elif isinstance(value, int) and value.bit_length() > 64:
        raise ApiError(400, f"{field} holds an integer of more than 64 bits", field)
    elif isinstance(value, float) and not math.isfinite(value):
        raise ApiError(400, f"{field} holds a number that is not finite", field)
    elif isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ApiError(400, f"{field or 'the name of a field'} holds a lone surrogate", field) from None
