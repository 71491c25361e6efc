"""From a request's jobs to its reply, whole or in chunks."""

import secrets
import time

from qsample.runtime.worker import Job
from qsample.server.bodies import Choice, Completion, Message, ToolCall, Usage
from qsample.server.chat_request import ChatRequest
from qsample.server.errors import ApiError
from qsample.server.logprobs import Logprobs
from qsample.server.relay import Delta
from qsample.server.requests import ChoicesRequest, CompletionRequest, StreamOptions
from qsample.text.spelling import Spelling


class Reply:
    def __init__(self, request: ChoicesRequest, jobs: list[Job], spelling: Spelling) -> None:
        self._jobs = jobs
        self._n = request.params.n
        self._is_chat = isinstance(request, ChatRequest)
        self._is_stream = request.stream
        self._options = request.stream_options or StreamOptions()
        self._wants_logprobs = request.params.logprobs is not None
        self._wants_prompt_logprobs = "prompt_logprobs" in (request.model_extra or {})
        self._calls = [0] * len(jobs)  # that each choice has sent
        self._echoes: dict[int, str] = {}  # that have yet to be sent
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
        # One object serves every chunk, with other choices each time.
        self._completion = Completion(
            id=f"{prefix}-{secrets.token_hex(12)}",
            object=kind,
            created=int(time.time()),
            model=request.model,
            choices=[],
        )
        if self._options.include_usage:
            self._completion.usage = None  # sent as null until the last chunk

    def whole(self) -> bytes:
        self._completion.usage = self._usage()
        if self._wants_prompt_logprobs and self._is_chat:
            self._completion.prompt_logprobs = self._logprobs[0].for_prompt()
        choices = (self._choice(Delta.whole(index, job)) for index, job in enumerate(self._jobs))
        return self._completion.encode_with(choices)

    def opening(self) -> bytes:
        if not self._is_chat:
            return b""
        role = Message(role="assistant", content="")
        choices = (Choice(index=i, logprobs=None, finish_reason=None, delta=role) for i in range(len(self._jobs)))
        return b"".join(self._event(choice, 0) for choice in choices)

    def chunk(self, delta: Delta) -> bytes:
        return self._event(self._choice(delta), delta.generated)

    def closing(self) -> bytes:
        done = b"data: [DONE]\n\n"
        if not self._options.include_usage:
            return done
        self._completion.choices, self._completion.usage = [], self._usage()
        return self._completion.event() + done

    def failure(self, error: ApiError) -> bytes:
        return error.body().event()

    def _event(self, choice: Choice, generated: int) -> bytes:
        self._completion.choices[:] = [choice]
        if self._options.include_usage and self._options.continuous_usage_stats:
            job = self._jobs[choice["index"]]
            self._completion.usage = _usage([job], [job], generated)
        return self._completion.event()

    def _choice(self, delta: Delta) -> Choice:
        choice: Choice = {"index": delta.index, "logprobs": None, "finish_reason": delta.finish_reason}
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
            empty: Message = {"role": "assistant", "content": None if delta.piece.calls else "", "refusal": None}
            choice["message"] = empty | self._message(delta)
        return choice

    def _message(self, delta: Delta) -> Message:
        piece = delta.piece
        message: Message = {"content": piece.text} if piece.text else {}
        if piece.reasoning:
            message["reasoning"] = message["reasoning_content"] = piece.reasoning
        for call in piece.calls:
            entry = ToolCall(id=call.id, type="function", function={"name": call.name, "arguments": call.arguments})
            if self._is_stream:
                entry["index"] = self._calls[delta.index]
                self._calls[delta.index] += 1
            message.setdefault("tool_calls", []).append(entry)
        return message

    def _usage(self) -> Usage:
        return _usage(self._jobs[:: self._n], self._jobs, sum(job.request.generated for job in self._jobs))


def _usage(one_a_prompt: list[Job], jobs: list[Job], generated: int) -> Usage:
    prompt = sum(job.request.prompt_length for job in one_a_prompt)
    reasoning = sum(job.text.reasoning_tokens for job in jobs if job.text is not None)
    return Usage(
        prompt_tokens=prompt,
        completion_tokens=generated,
        total_tokens=prompt + generated,
        prompt_tokens_details={"cached_tokens": sum(job.request.reused for job in one_a_prompt)},
        completion_tokens_details={"reasoning_tokens": min(reasoning, generated)},
    )
