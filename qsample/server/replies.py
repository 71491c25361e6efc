"""OpenAI's shapes for a reply, whole or in chunks."""

import codecs
import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from qsample.runtime.request import Request
from qsample.runtime.worker import Job
from qsample.server.fields import Order
from qsample.server.relay import News
from qsample.server.spelling import Spelling

UNLIKELY = -9999.0  # OpenAI's floor, as JSON has no infinity
_encode = json.JSONEncoder(ensure_ascii=True, separators=(",", ":")).encode  # some clients end a line at U+2028


def event(value: Any) -> bytes:
    return f"data: {_encode(value)}\n\n".encode()


class Reply:
    def __init__(self, order: Order, jobs: list[Job], model: str, spelling: Spelling) -> None:
        self._order, self._jobs = order, jobs
        self._head = {
            "id": f"{'chatcmpl' if order.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": f"chat.completion{'.chunk' * order.stream}" if order.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        } | ({"usage": None} if order.include_usage else {})
        prompts = (prompt for prompt in order.prompts for _ in range(order.params.n))
        self._logprobs = [
            _Logprobs(job.request, spelling, len(prompt) if isinstance(prompt, str) else 0)
            for job, prompt in zip(jobs, prompts, strict=True)
        ]

    def whole(self) -> bytes:
        done = (job.result.result() for job in self._jobs)
        choices = [self._choice(News(i, d.text, len(d.token_ids), d.finish_reason)) for i, d in enumerate(done)]
        return _encode(self._head | {"choices": choices, "usage": self._usage()}).encode()

    def opening(self) -> bytes:
        if not self._order.chat:
            return b""
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(event(self._head | {"choices": [{"index": i} | role]}) for i in range(len(self._jobs)))

    def chunk(self, news: News) -> bytes:
        return event(self._head | {"choices": [self._choice(news)]})

    def closing(self) -> bytes:
        usage = event(self._head | {"choices": [], "usage": self._usage()}) if self._order.include_usage else b""
        return usage + b"data: [DONE]\n\n"

    def _choice(self, news: News) -> dict[str, Any]:
        order, logprobs = self._order, self._logprobs[news.index]
        choice: dict[str, Any] = {"index": news.index, "logprobs": None, "finish_reason": news.finish_reason}
        if order.params.logprobs is not None:
            choice["logprobs"] = logprobs.for_chat(news.tokens) if order.chat else logprobs.for_text(news.tokens)
        if not order.chat:
            choice["text"] = news.text
        elif order.stream:
            choice["delta"] = {"content": news.text} if news.text else {}
        else:
            choice["message"] = {"role": "assistant", "content": news.text, "refusal": None}
        return choice

    def _usage(self) -> dict[str, int]:
        prompt = sum(job.request.prompt_length for job in self._jobs[:: self._order.params.n])
        output = sum(job.request.generated for job in self._jobs)
        return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


class _Logprobs:
    """One choice's log-probabilities. Each call reports the tokens from the last call's `end` to its own."""

    def __init__(self, request: Request, spelling: Spelling, offset: int) -> None:
        self._request, self._spelling, self._offset, self._reported = request, spelling, offset, 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def for_chat(self, end: int) -> dict[str, Any]:
        content = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*pair) for pair in top.items()]}
            for token, logprob, top in self._fresh(end)
        ]
        return {"content": content, "refusal": None}

    def for_text(self, end: int) -> dict[str, Any]:
        string = self._spelling.string
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in self._fresh(end):
            columns["tokens"].append(string(token))
            columns["token_logprobs"].append(logprob)
            columns["top_logprobs"].append({string(each): p for each, p in (top | {token: logprob}).items()})
            columns["text_offset"].append(self._offset)
            self._offset += len(self._characters.decode(self._spelling.shown(token)))
        return columns

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self._spelling.string(token), "logprob": logprob, "bytes": list(self._spelling.data(token))}

    def _fresh(self, end: int) -> Iterator[tuple[int, float, dict[int, float]]]:
        request, start, self._reported = self._request, self._reported, end
        for at in range(start, end):
            top = request.top_logprobs[at] if request.params.logprobs else {}
            yield request.tokens[request.prompt_length + at], max(request.logprobs[at], UNLIKELY), top
