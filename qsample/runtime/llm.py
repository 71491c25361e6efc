"""`LLM`: generate from a bundle."""

import asyncio
import os
import queue
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from numbers import Integral
from typing import Any

from qsample.errors import ParameterError
from qsample.params import SamplingParams, check_list
from qsample.runtime.callers import Caller
from qsample.runtime.preparation import Prompt
from qsample.runtime.request import Completion
from qsample.runtime.runner import Runner
from qsample.runtime.worker import Job, Worker
from qsample.text.chat import ChatOptions
from qsample.text.messages import Messages
from qsample.text.reply import Piece
from qsample.text.turn import ChatPrompt

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Generates text from `model`: a bundle, or anything `export` takes. All threads and tasks share one batch.

    `speculate` is "lookup", "mtp" or a draft model. It changes the speed, and not the tokens.
    `device` is one of OpenVINO's, such as "GPU", for `backend="openvino"`.
    `ray` is the address of a cluster for a split model's ranks. Without it, one is started on loopback.
    `max_context` is the most tokens of a prompt and its output. The native back ends' default is the model's own.
    `kv_cache` is the type of their cache, "float32", "float16" or "int8", and `kv_cache_memory` its most MiB.
    `chat_template` is a file that replaces the bundle's template.
    `adapters` gives a name to each LoRA adapter's folder or hub id. `SamplingParams(adapter=...)` then picks one.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        backend: str = "auto",
        slots: int | None = None,
        threads: int | None = None,
        prefix_cache: bool = True,
        speculate: str | os.PathLike[str] | None = None,
        device: str | None = None,
        ray: str | None = None,
        max_context: int | None = None,
        kv_cache: str | None = None,
        kv_cache_memory: int | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    ) -> None:
        self._runner = Runner(
            model,
            backend=backend,
            slots=slots,
            threads=threads,
            prefix_cache=prefix_cache,
            speculate=speculate,
            device=device,
            ray=ray,
            max_context=max_context,
            kv_cache=kv_cache,
            kv_cache_memory=kv_cache_memory,
            chat_template=chat_template,
            adapters=adapters,
        )

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """Complete `prompts`, giving `n` completions for each, in order. `params` is one for all, or one each."""
        with self._runner.running(self._jobs_for_all(prompts, params)) as jobs:
            return [job.result.result() for job in jobs]

    async def agenerate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """`generate` for asyncio. Cancelling the task frees its slots."""
        with self._runner.running(await asyncio.to_thread(self._jobs_for_all, prompts, params)) as jobs:
            return [await asyncio.wrap_future(job.result) for job in jobs]

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: Params = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[Completion]:
        """`generate` for one conversation, or a list of them. docs/guide/chat.md has the keywords."""
        first = messages[0] if isinstance(messages, Sequence) and messages else None
        conversations: Any = messages if isinstance(first, Sequence) and not isinstance(first, str) else [messages]
        options = ChatOptions(tools, tool_choice, parallel_tool_calls, chat_template_kwargs, continue_final_message)
        return self.generate([self._runner.preparation.chat.encode(each, options) for each in conversations], params)

    def chat_prompt(self, messages: Messages, **keywords: Any) -> list[int]:
        """A conversation as a prompt for `generate`, `agenerate` or `stream`. It takes the keywords of `chat`."""
        return self._runner.preparation.chat.encode(messages, ChatOptions(**keywords))

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> "Stream":
        """The text of one completion, piece by piece."""
        self._runner.preparation.needs_tokenizer()
        job, *others = self._runner.jobs(prompt, params, Caller())
        if others:
            raise ParameterError("n must be 1 for a stream", field="n")
        return Stream(self._runner.worker, job)

    def _jobs_for_all(self, prompts: Any, params: Params) -> list[Job]:
        prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
        prompts = [prompts] if isinstance(prompts, str | ChatPrompt) else check_list("prompts", prompts, 2**31)
        if prompts and isinstance(prompts[0], Integral):
            prompts = [prompts]
        each = list(params) if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ParameterError(
                f"params must be one for all or one each: got {len(each)} for {len(prompts)} prompts", field="params"
            )
        jobs, caller = [], Caller()
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            try:
                jobs += self._runner.jobs(prompt, own, caller)
            except ParameterError as error:
                if len(prompts) == 1:
                    raise
                raise error.at(f"prompts[{index}]") from None
        return jobs


class Stream(Iterator[str], AbstractContextManager["Stream"]):
    """An iterator over the text of one completion. Closing or dropping it cancels the request."""

    def __init__(self, worker: Worker, job: Job) -> None:
        pieces: queue.SimpleQueue[Piece | None] = queue.SimpleQueue()
        self._pieces, self._job, self._worker = pieces, job, worker
        job.on_text = pieces.put
        job.result.add_done_callback(lambda _: pieces.put(None))
        weakref.finalize(self, worker.cancel, [job])
        worker.submit([job])

    def __next__(self) -> str:
        return next(piece.text for piece in self.parts() if piece.text)

    def parts(self) -> Iterator[Piece]:
        """Iterate over the reply's pieces, which hold its reasoning and tool calls as well as its text."""
        yield from iter(self._pieces.get, None)
        self._pieces.put(None)
        self._job.result.result()  # raises if the back end failed

    @property
    def completion(self) -> Completion:
        """The finished completion. Reading it waits for the request to end."""
        return self._job.result.result()

    def close(self) -> None:
        self._worker.cancel([self._job])

    def __exit__(self, *_: object) -> None:
        self.close()
