"""Writes the reply to a completion or a chat in OpenAI's shape, whole or in chunks."""

import secrets
import time

from pydantic_core import to_json

from qsample.runtime.worker import Job
from qsample.server.chat_request import ChatRequest
from qsample.server.errors import ApiError
from qsample.server.logprobs import Json, Logprobs
from qsample.server.relay import Delta
from qsample.server.requests import ChoicesRequest, CompletionRequest, StreamOptions
from qsample.server.toolbox import Toolbox
from qsample.text.spelling import Spelling

_EVENT = b"data: %b\n\n"  # a server-sent event


class Reply:
    def __init__(self, request: ChoicesRequest, jobs: list[Job], spelling: Spelling) -> None:
        self._jobs = jobs
        self._n = request.params.n
        self._is_chat = isinstance(request, ChatRequest)
        self._toolbox = request.toolbox if isinstance(request, ChatRequest) else Toolbox([])
        self._is_stream = request.stream
        self._options = request.stream_options or StreamOptions()
        self._wants_logprobs = request.params.logprobs is not None
        self._wants_prompt_logprobs = "prompt_logprobs" in (request.model_extra or {})
        self._calls = [0] * len(jobs)  # how many tool calls each choice has sent
        self._echoes: dict[int, str] = {}  # by choice, the echoed prompts that have yet to be sent
        self._logprobs = [Logprobs(job.request, spelling) for job in jobs]
        if isinstance(request, CompletionRequest):
            for index, job in enumerate(jobs):
                given, ids = request.prompts[index // self._n], job.request.tokens[: job.request.prompt_length]
                text = given if isinstance(given, str) else ""
                if request.echo:
                    is_as_typed = text and request.truncate_prompt_tokens is None and not self._wants_logprobs
                    self._echoes[index] = text if is_as_typed else spelling.tokenizer.decode(ids, False)
                self._logprobs[index] = Logprobs(job.request, spelling, 0 if request.echo else len(text), request.echo)

        prefix, kind = "cmpl", "text_completion"
        if self._is_chat:
            prefix, kind = "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion"
        identity = f"{prefix}-{secrets.token_hex(12)}"
        self._head: Json = {"id": identity, "object": kind, "created": int(time.time()), "model": request.model}

    def whole(self) -> bytes:
        """Encode one choice at a time: encoding holds the GIL, and a choice takes ten times the memory of its JSON."""
        reply = self._head | {"choices": [], "usage": self._total_usage()}
        if self._wants_prompt_logprobs and self._is_chat:
            reply["prompt_logprobs"] = self._logprobs[0].for_prompt()
        before, key, after = _encode(reply).partition(b'"choices":[')
        choices = (_encode(self._choice(Delta.whole(index, job))) for index, job in enumerate(self._jobs))
        return b"".join([before, key, b",".join(choices), after])

    def opening(self) -> bytes:
        if not self._is_chat:
            return b""
        choice = {"logprobs": None, "finish_reason": None, "delta": {"role": "assistant", "content": ""}}
        return b"".join(self._chunk({"index": index} | choice, 0) for index in range(len(self._jobs)))

    def chunk(self, delta: Delta) -> bytes:
        return self._chunk(self._choice(delta), delta.generated)

    def closing(self) -> bytes:
        done = _EVENT % b"[DONE]"
        if not self._options.include_usage:
            return done
        return _EVENT % _encode(self._head | {"choices": [], "usage": self._total_usage()}) + done

    def failure(self, error: ApiError) -> bytes:
        return _EVENT % error.body()

    def _chunk(self, choice: Json, generated: int) -> bytes:
        chunk = self._head | {"choices": [choice]}
        if self._options.include_usage:
            job = self._jobs[choice["index"]]
            chunk["usage"] = _usage([job], [job], generated) if self._options.continuous_usage_stats else None
        return _EVENT % _encode(chunk)

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {"index": delta.index, "logprobs": None, "finish_reason": delta.finish_reason}
        if delta.finish_reason is not None:
            choice["seed"] = self._jobs[delta.index].request.seed
        logprobs = self._logprobs[delta.index]
        if self._wants_logprobs:
            report = logprobs.for_chat if self._is_chat else logprobs.for_text
            choice["logprobs"] = report(delta.generated)
        if not self._is_chat:
            choice["text"] = self._echoes.pop(delta.index, "") + delta.piece.text
            if self._wants_prompt_logprobs:
                choice["prompt_logprobs"] = logprobs.for_prompt()
        elif self._is_stream:
            choice["delta"] = self._message(delta)
        else:
            empty = {"role": "assistant", "content": None if delta.piece.calls else "", "refusal": None}
            choice["message"] = empty | self._message(delta)
        return choice

    def _message(self, delta: Delta) -> Json:
        piece = delta.piece
        message: Json = {"content": piece.text} if piece.text else {}
        if piece.reasoning:
            message["reasoning"] = message["reasoning_content"] = piece.reasoning  # clients read either name
        for call in piece.calls:
            address, is_custom, text = self._toolbox.for_caller(call)
            kind, key = ("custom", "input") if is_custom else ("function", "arguments")
            entry: Json = {"id": call.id, "type": kind, kind: {"name": address.name, key: text}}
            if self._is_stream:
                entry["index"] = self._calls[delta.index]
                self._calls[delta.index] += 1
            message.setdefault("tool_calls", []).append(entry)
        return message

    def _total_usage(self) -> Json:
        return _usage(self._jobs[:: self._n], self._jobs, sum(job.request.generated for job in self._jobs))


def _encode(value: Json) -> bytes:
    return to_json(value, ensure_ascii=True, inf_nan_mode="null")  # ASCII, since some clients end a line at U+2028


def _usage(one_per_prompt: list[Job], jobs: list[Job], generated: int) -> Json:
    prompt = sum(job.request.prompt_length for job in one_per_prompt)
    reasoning = sum(job.text.reasoning_tokens for job in jobs if job.text is not None)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(job.request.reused for job in one_per_prompt)},
        "completion_tokens_details": {"reasoning_tokens": min(reasoning, generated)},
    }
