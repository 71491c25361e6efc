"""The Python model that Triton loads. Each request has a thread that waits on the engine and sends its output."""

import dataclasses
import json
import queue
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from qsample.backends.caching import Caching
from qsample.errors import ParameterError, QsampleError, first_line
from qsample.params import unknown_name
from qsample.runtime.callers import remote_caller
from qsample.runtime.logprobs import check_reply_size
from qsample.runtime.preparation import Prompt
from qsample.runtime.runner import Runner
from qsample.runtime.worker import Job
from qsample.text.chat import ChatOptions
from qsample.text.grammar_source import GrammarError
from qsample.triton.protocol import INPUTS, Inputs, read_request, write_response
from qsample.triton.repository import BUNDLE, DRAFT

MAX_WAITING = 256  # requests that may wait for a slot
MAX_SEQUENCES = 128  # the most that one request may ask for
POLL_SECONDS = 0.05  # Triton reports a cancellation only when it is asked
CHAT_OPTIONS = tuple(field.name for field in dataclasses.fields(ChatOptions))
Outputs = dict[str, np.ndarray]


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        folder = Path(arguments["model_repository"], arguments["model_version"])
        given = json.loads(arguments["model_config"]).get("parameters", {})
        settings: dict[str, Any] = {
            name: given[name]["string_value"]
            for name in ("backend", "device", "slots", "threads", "speculate", "ray", *Caching._fields)
            if name in given
        }
        for name in ("slots", "threads", "max_context", "kv_cache_memory"):
            if settings.get(name, "").isdecimal():
                settings[name] = int(settings[name])
        if settings.get("speculate") == DRAFT:
            settings["speculate"] = folder / DRAFT
        self._runner = Runner(folder / BUNDLE, **settings)
        self._shares_prefixes = given.get("share_prefixes", {}).get("string_value") == "true"
        self._threads: set[threading.Thread] = set()
        self._is_closing = False

    def execute(self, requests: Sequence[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            if len(self._threads) >= self._runner.slots + MAX_WAITING:
                _send_error(sender, "the queue is full", triton.TritonError.UNAVAILABLE)
                continue
            tensors = {each.name(): each.as_numpy().copy() for each in request.inputs() if each.name() in INPUTS}
            thread = threading.Thread(target=self._serve, args=(sender, tensors))
            self._threads.add(thread)
            thread.start()

    def finalize(self) -> None:
        self._is_closing = True
        for thread in list(self._threads):
            thread.join()
        del self._runner

    def _serve(self, sender: Any, tensors: dict[str, np.ndarray]) -> None:
        try:
            inputs = read_request(tensors)
            with closing(self._responses(inputs, self._jobs(inputs), sender)) as responses:
                for outputs, is_last in responses:
                    response = triton.InferenceResponse([triton.Tensor(*each) for each in outputs.items()])
                    sender.send(response, triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL if is_last else 0)
        except Exception as error:
            _send_error(sender, str(error) if isinstance(error, QsampleError) else first_line(error), _code(error))
        finally:
            self._threads.discard(threading.current_thread())

    def _jobs(self, inputs: Inputs) -> list[Job]:
        if inputs.params.n > MAX_SEQUENCES:
            raise ParameterError(f"num_return_sequences must be at most {MAX_SEQUENCES}", field="num_return_sequences")
        caller = remote_caller(inputs.cache_salt, inputs.prompt_cache_key, self._shares_prefixes)
        jobs = self._runner.jobs(self._prompt(inputs), inputs.params, caller)
        check_reply_size([job.request for job in jobs])
        return jobs

    def _prompt(self, inputs: Inputs) -> Prompt:
        if inputs.text is not None:
            return inputs.text
        for name in inputs.chat_options.keys() - set(CHAT_OPTIONS):
            raise ParameterError(unknown_name(name, CHAT_OPTIONS, "key of chat_options"), field="chat_options")
        return self._runner.preparation.chat.encode(inputs.messages, ChatOptions(**inputs.chat_options))

    def _responses(self, inputs: Inputs, jobs: list[Job], sender: Any) -> Generator[tuple[Outputs, bool], None, None]:
        """Run the jobs, and yield each response's outputs with whether it is the last."""
        pieces: queue.SimpleQueue[tuple[int, str | None]] = queue.SimpleQueue()  # None ends a sequence
        for index, job in enumerate(jobs):
            if inputs.stream:
                pieces.put((index, inputs.echoed))
                job.on_text = lambda piece, index=index: pieces.put((index, piece.text))
            job.result.add_done_callback(lambda _, index=index: pieces.put((index, None)))  # type: ignore[misc]
        unfinished, polled = len(jobs), 0.0
        with self._runner.running(jobs):
            while unfinished:
                if (now := time.monotonic()) - polled >= POLL_SECONDS:
                    polled = now
                    if self._is_closing or sender.is_cancelled():
                        raise QsampleError("the request was cancelled", code="cancelled")
                try:
                    index, text = pieces.get(timeout=POLL_SECONDS)
                except queue.Empty:
                    continue
                if text:
                    yield write_response([index], [text]), False
                elif text is None:
                    unfinished -= 1
                    if (failure := jobs[index].request.failure) is not None:
                        raise failure
                    if inputs.stream:
                        yield write_response([index], [""], [jobs[index].result.result()]), not unfinished
        if not inputs.stream:
            done = [job.result.result() for job in jobs]
            yield write_response(range(len(done)), [inputs.echoed + each.text for each in done], done), True


def _code(error: Exception) -> Any:
    if isinstance(error, ParameterError | GrammarError) or getattr(error, "code", None) == "all_masked":
        return triton.TritonError.INVALID_ARG
    return triton.TritonError.CANCELLED if getattr(error, "code", None) == "cancelled" else triton.TritonError.INTERNAL


def _send_error(sender: Any, message: str, code: Any) -> None:
    response = triton.InferenceResponse(error=triton.TritonError(message, code))
    sender.send(response, triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
