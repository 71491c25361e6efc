"""`LLM`: generate from a bundle."""

import asyncio
import os
import queue
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from qsample.backends import Setup, check_settings
from qsample.bundle import TOKENIZER
from qsample.errors import ParameterError
from qsample.params import SamplingParams, check_list
from qsample.runtime.chat import Messages
from qsample.runtime.engine import Engine
from qsample.runtime.locate import locate
from qsample.runtime.request import Completion, check_ids, make_requests
from qsample.runtime.text import Text
from qsample.runtime.tokenizer import Tokenizer
from qsample.runtime.worker import Job, Worker

DEFAULT_SLOTS = 8
Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """`model` is a bundle, or anything `export` takes. Calls from several threads or tasks share one batch."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        backend: str = "auto",
        slots: int | None = None,
        threads: int | None = None,
        prefix_cache: bool = True,
    ) -> None:
        check_settings(backend, DEFAULT_SLOTS if slots is None else slots, threads)
        bundle = locate(model).of_kind("model")
        self._manifest = bundle.manifest
        self._tokenizer = Tokenizer(bundle) if TOKENIZER in bundle.manifest.files else None
        slots = slots or bundle.manifest.options.batch_size or DEFAULT_SLOTS
        self._worker = Worker(Engine(backend, bundle, Setup(slots, threads), prefix_cache))

    def generate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """Completions in the order of `prompts`, `n` in a row for each. `params` is one for all, or one each."""
        with self._running(self._jobs_for_all(prompts, params)) as jobs:
            return [job.result.result() for job in jobs]

    async def agenerate(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """`generate` for asyncio. Cancelling the task frees its slots."""
        with self._running(self._jobs_for_all(prompts, params)) as jobs:
            return [await asyncio.wrap_future(job.result) for job in jobs]

    def chat(self, messages: Messages | Sequence[Messages], params: Params = None) -> list[Completion]:
        """`generate` for one conversation, or a list of them."""
        many = isinstance(messages, Sequence) and messages and not isinstance(messages[0], Mapping | str)
        conversations: Any = messages if many else [messages]
        return self.generate([self.chat_prompt(each) for each in conversations], params)

    def chat_prompt(self, messages: Messages) -> list[int]:
        """A conversation as a prompt for `generate`, `agenerate` or `stream`."""
        return self._needs_tokenizer().encode_chat(messages)

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> "Stream":
        """The text of one completion, piece by piece."""
        self._needs_tokenizer()
        job, *others = self._jobs(prompt, params)
        if others:
            raise ParameterError("n must be 1 for a stream")
        return Stream(self._worker, job)

    @contextmanager
    def _running(self, jobs: list[Job]) -> Iterator[list[Job]]:
        try:
            self._worker.submit(jobs)
            yield jobs
        finally:
            self._worker.cancel(jobs)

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
                jobs += self._jobs(prompt, own)
            except ParameterError as error:
                raise ParameterError(f"prompts[{index}]: {error}" if len(prompts) > 1 else str(error)) from None
        return jobs

    def _jobs(self, prompt: Prompt, params: Any) -> list[Job]:
        ids = self._needs_tokenizer().encode(prompt) if isinstance(prompt, str) else prompt
        ids = check_ids("the prompt", ids, self._manifest.vocab_size)
        if not ids:
            if self._manifest.generation.bos_token_id is None:
                raise ParameterError("the prompt is empty, and this model has no BOS token to start from")
            ids = [self._manifest.generation.bos_token_id]
        requests = make_requests(ids, SamplingParams() if params is None else params, self._manifest)
        if requests[0].params.stop:
            self._needs_tokenizer()
        return [Job(request, Text(self._tokenizer, request) if self._tokenizer else None) for request in requests]

    def _needs_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ParameterError("this model came without a tokenizer, so it takes and gives token ids only")
        return self._tokenizer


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
