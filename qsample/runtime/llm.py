"""`LLM`: generate from a bundle."""

import asyncio
import os
import queue
import weakref
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from qsample.errors import ParameterError
from qsample.params import SamplingParams, check_list
from qsample.runtime.chat import Messages
from qsample.runtime.request import Completion
from qsample.runtime.runner import Prompt, Runner
from qsample.runtime.worker import Job, Worker

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """`model` is a bundle, or anything `export` takes. Calls from several threads or tasks share one batch.

    `speculate` is "lookup", "mtp" or a draft model. It changes the speed, and not the tokens.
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
    ) -> None:
        self._runner = Runner(
            model, backend=backend, slots=slots, threads=threads, prefix_cache=prefix_cache, speculate=speculate
        )

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """Completions in the order of `prompts`, `n` in a row for each. `params` is one for all, or one each."""
        with self._runner.running(self._jobs_for_all(prompts, params)) as jobs:
            return [job.result.result() for job in jobs]

    async def agenerate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """`generate` for asyncio. Cancelling the task frees its slots."""
        with self._runner.running(self._jobs_for_all(prompts, params)) as jobs:
            return [await asyncio.wrap_future(job.result) for job in jobs]

    def chat(self, messages: Messages | Sequence[Messages], params: Params = None) -> list[Completion]:
        """`generate` for one conversation, or a list of them."""
        many = isinstance(messages, Sequence) and messages and not isinstance(messages[0], Mapping | str)
        conversations: Any = messages if many else [messages]
        return self.generate([self.chat_prompt(each) for each in conversations], params)

    def chat_prompt(self, messages: Messages) -> list[int]:
        """A conversation as a prompt for `generate`, `agenerate` or `stream`."""
        return self._runner.needs_tokenizer().encode_chat(messages)

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> "Stream":
        """The text of one completion, piece by piece."""
        self._runner.needs_tokenizer()
        job, *others = self._runner.jobs(prompt, params)
        if others:
            raise ParameterError("n must be 1 for a stream")
        return Stream(self._runner.worker, job)

    def _jobs_for_all(self, prompts: Any, params: Params) -> list[Job]:
        prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
        prompts = [prompts] if isinstance(prompts, str) else check_list("prompts", prompts, 2**31)
        if prompts and isinstance(prompts[0], Integral):
            prompts = [prompts]
        each = list(params) if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ParameterError(f"params must be one for all or one each: got {len(each)} for {len(prompts)} prompts")
        jobs = []
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            try:
                jobs += self._runner.jobs(prompt, own)
            except ParameterError as error:
                raise ParameterError(f"prompts[{index}]: {error}" if len(prompts) > 1 else str(error)) from None
        return jobs


class Stream(Iterator[str]):
    """Pieces of text. Closing or dropping it cancels the request."""

    def __init__(self, worker: Worker, job: Job) -> None:
        pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._pieces, self._job, self._worker = pieces, job, worker
        job.on_text = pieces.put
        job.result.add_done_callback(lambda _: pieces.put(None))
        weakref.finalize(self, worker.cancel, [job])
        worker.submit([job])

    def __next__(self) -> str:
        if (piece := self._pieces.get()) is not None:
            return piece
        self._pieces.put(None)
        self._job.result.result()  # raises if the back end failed
        raise StopIteration

    @property
    def completion(self) -> Completion:
        """Waits for the request to end."""
        return self._job.result.result()

    def close(self) -> None:
        self._worker.cancel([self._job])

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
