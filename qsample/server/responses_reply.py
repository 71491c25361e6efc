"""A reply of the Responses API: output items that open, grow and close, and an event for each of those changes."""

import json
import secrets
import time
from typing import Any

from qsample.runtime.worker import Job
from qsample.server.errors import ApiError
from qsample.server.logprobs import Json, Logprobs
from qsample.server.relay import Delta
from qsample.server.responses_request import ResponsesRequest
from qsample.text.reply import Call
from qsample.text.spelling import Spelling

_PARTS = {"message": "output_text", "reasoning": "reasoning_text"}  # an item's type, and that of its content


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class ResponsesReply:
    def __init__(self, request: ResponsesRequest, jobs: list[Job], spelling: Spelling) -> None:
        (self._job,) = jobs
        params = self._job.request.params
        self._logprobs = None if params.logprobs is None else Logprobs(self._job.request, spelling)
        self._events: list[bytes] = []
        self._count = 0
        self._items: list[Json] = []
        self._part: Json | None = None  # the content part that is being written, which belongs to the last item
        self._toolbox = request.toolbox
        self._response: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": request.model,
            "output": self._items,
            "usage": None,
            "store": False,
            "tools": [tool.model_dump() for tool in request.tools],
            "text": request.text.model_dump(by_alias=True, exclude_none=True),
            "temperature": 1.0 if params.temperature is None else params.temperature,
            "top_p": 1.0 if params.top_p is None else params.top_p,
            "metadata": request.metadata or {},
            "truncation": request.truncation,
            **request.model_dump(include={"instructions", "max_output_tokens", "tool_choice", "parallel_tool_calls"}),
        }

    def whole(self) -> bytes:
        self.chunk(Delta.whole(0, self._job))
        self.closing()
        return json.dumps(self._response).encode()

    def opening(self) -> bytes:
        self._emit("response.created", response=self._response)
        self._emit("response.in_progress", response=self._response)
        return self._take()

    def chunk(self, delta: Delta) -> bytes:
        piece = delta.piece
        if piece.reasoning:
            self._write("reasoning", piece.reasoning)
        if text := piece.text.removesuffix(piece.after_calls):
            self._write("message", text, logprobs=self._unreported(delta))
        for call in piece.calls:
            self._call(call)
        if piece.after_calls:
            self._write("message", piece.after_calls, logprobs=self._unreported(delta))
        if self._part is not None and "logprobs" in self._part:
            self._part["logprobs"] += self._unreported(delta)
        return self._take()

    def _unreported(self, delta: Delta) -> list[Any]:
        """Return the log-probabilities of the tokens that no message has reported yet."""
        return [] if self._logprobs is None else self._logprobs.for_chat(delta.generated)["content"]

    def closing(self) -> bytes:
        request, output = self._job.request, self._job.text
        status = "incomplete" if request.finish_reason == "length" else "completed"
        if not self._items:
            self._open("message")
        self._close(status)
        usage = {
            "input_tokens": request.prompt_length,
            "input_tokens_details": {"cached_tokens": request.reused, "cache_write_tokens": 0},
            "output_tokens": request.generated,
            "output_tokens_details": {"reasoning_tokens": output.reasoning_tokens if output else 0},
            "total_tokens": len(request.tokens),
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self._response |= {"status": status, "usage": usage, "incomplete_details": details}
        self._emit(f"response.{status}", response=self._response)
        return self._take()

    def failure(self, error: ApiError) -> bytes:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._response |= {"status": "failed", "error": {"code": code, "message": error.message}}
        self._emit("response.failed", response=self._response)
        return self._take()

    def _write(self, kind: str, text: str, **logprobs: Any) -> None:
        if self._part is None or self._items[-1]["type"] != kind:
            self._open(kind)
        assert self._part is not None
        self._part["text"] += text
        for name, entries in logprobs.items():
            self._part[name] += entries
        self._emit(f"response.{_PARTS[kind]}.delta", **self._place(), content_index=0, delta=text, **logprobs)

    def _open(self, kind: str) -> None:
        part: Json = {"type": _PARTS[kind], "text": ""}
        if kind == "message":
            self._add({"type": kind, "id": _new_id("msg"), "role": "assistant", "content": []})
            part |= {"annotations": [], "logprobs": []}
        else:
            self._add({"type": kind, "id": _new_id("rs"), "summary": [], "content": []})
        self._part = part
        self._items[-1]["content"].append(self._part)
        self._emit("response.content_part.added", **self._place(), content_index=0, part=self._part)

    def _close(self, status: str = "completed") -> None:
        part, self._part = self._part, None
        if part is not None:
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            self._emit(f"response.{part['type']}.done", **self._place(), content_index=0, **whole)
            self._emit("response.content_part.done", **self._place(), content_index=0, part=part)
            self._finish(status)

    def _call(self, call: Call) -> None:
        (namespace, name), is_custom, text = self._toolbox.for_caller(call)
        kind, prefix, key = ("custom_tool_call", "ctc", "input") if is_custom else ("function_call", "fc", "arguments")
        item = {"type": kind, "id": _new_id(prefix), "call_id": call.id, "name": name, key: ""}
        self._add(item if namespace is None else item | {"namespace": namespace})
        self._items[-1][key] = text
        self._emit(f"response.{kind}_{key}.delta", **self._place(), delta=text)
        whole = {key: text} if is_custom else {"name": name, key: text}
        self._emit(f"response.{kind}_{key}.done", **self._place(), **whole)
        self._finish("completed")

    def _add(self, item: Json) -> None:
        self._close()
        self._items.append(item | {"status": "in_progress"})
        self._emit("response.output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _finish(self, status: str) -> None:
        self._items[-1]["status"] = status
        self._emit("response.output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _place(self) -> Json:
        return {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}

    def _emit(self, kind: str, **fields: Any) -> None:
        data = json.dumps({"type": kind, "sequence_number": self._count, **fields})
        self._events.append(f"event: {kind}\ndata: {data}\n\n".encode())
        self._count += 1

    def _take(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)
