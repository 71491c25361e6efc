"""A loaded model: it turns prompts and parameters into jobs, and runs them. `LLM` and the commands are built on it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from qsample.backends import Setup, check_settings, default_slots, implied_targets
from qsample.bundle import ATTACHED, Bundle
from qsample.errors import ParameterError
from qsample.runtime.callers import Caller
from qsample.runtime.drafters import open_drafter
from qsample.runtime.engine import Engine
from qsample.runtime.preparation import Preparation, Prompt
from qsample.runtime.worker import Job, Worker
from qsample.store.locate import Keywords, locate_with_source

TEXT = ("model", ATTACHED)  # the kinds of bundle that take a text prompt
DEFAULT_SLOTS = 8
DEFAULT_DRAFTS = 8  # the drafts to export for, when a model is exported on demand to speculate


def bundle_for(
    model: str | os.PathLike[str], backend: str, asked: Keywords, speculative: bool = False, kinds: Sequence[str] = TEXT
) -> Bundle:
    """Open the bundle for `model`, exporting it if need be with the options `asked` for and those the run needs."""
    implied = implied_options(backend, speculative)
    return locate_with_source(model, asked, implied=implied, kinds=kinds).bundle.of_kind(*kinds)


def implied_options(backend: str, speculative: bool) -> Keywords:
    return {"target": implied_targets(backend), "speculative_tokens": DEFAULT_DRAFTS if speculative else 0}


class Runner:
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
        export_options: Keywords | None = None,
        kinds: Sequence[str] = TEXT,
    ) -> None:
        check_settings(backend, DEFAULT_SLOTS if slots is None else slots, threads, device)
        self.bundle = bundle_for(model, backend, export_options or {}, speculate is not None, kinds)
        self.manifest = self.bundle.manifest
        if ray is not None and not (self.manifest.ranks and isinstance(ray, str)):
            message = "ray takes a cluster's address, and only for a model with pipeline_parallel or tensor_parallel"
            raise ParameterError(message, field="ray")
        self.preparation = Preparation(self.bundle)
        self.slots = slots or default_slots(backend, self.bundle, DEFAULT_SLOTS)
        setup = Setup(self.slots, threads, shares_cores=speculate not in (None, "lookup"), device=device, ray=ray)
        drafter = None if speculate is None else open_drafter(speculate, self.bundle, backend, setup)
        setup = setup._replace(shares_cores=setup.shares_cores and drafter is not None)
        self.worker = Worker(Engine(backend, self.bundle, setup, prefix_cache, drafter))

    def jobs(self, prompt: Prompt, params: Any, caller: Caller | None = None) -> list[Job]:
        if getattr(params, "prompt_logprobs", None) is not None and not self.worker.engine.batch.backend.can_score:
            message = (
                "prompt_logprobs needs a scoring graph, and this bundle has none for this back end. Export it again, "
                "for TensorRT with --target tensorrt. An NPU and an attached model cannot score."
            )
            raise ParameterError(message, field="prompt_logprobs", code="unsupported_parameter")
        return self.preparation.jobs(prompt, params, self.slots, caller)

    @contextmanager
    def running(self, jobs: list[Job]) -> Iterator[list[Job]]:
        """Run `jobs` while the block lasts. Leaving it cancels whatever has not finished."""
        try:
            self.worker.submit(jobs)
            yield jobs
        finally:
            self.worker.cancel(jobs)
