"""A loaded model: it turns prompts and parameters into jobs, and runs them. `LLM` and the commands are built on it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from qsample import kernels
from qsample.backends import (
    WITH_PROGRAMS,
    Setup,
    as_opened,
    check_settings,
    default_slots,
    implied_targets,
    resolve_for_adapters,
    runs_program,
)
from qsample.backends.caching import Caching
from qsample.backends.pages import MORE_MEMORY
from qsample.bundle import ATTACHED, Bundle
from qsample.errors import ParameterError
from qsample.runtime.adapters import check_adapter, find_adapters, fit_adapters
from qsample.runtime.callers import Caller
from qsample.runtime.drafters import open_drafter
from qsample.runtime.engine import Engine
from qsample.runtime.preparation import Preparation, Prompt
from qsample.runtime.worker import Job, Worker
from qsample.store.locate import Keywords, Located, locate_with_source
from qsample.text import template

TEXT = ("model", ATTACHED)  # the kinds of bundle that take a text prompt
DEFAULT_SLOTS = 8
_WITHOUT_A_PROGRAM = {"target", "batch_size", "prefill_length", "pipeline_parallel", "tensor_parallel"}  # or perhaps
DEFAULT_DRAFTS = 8  # the drafts to export for, when a model is exported on demand to speculate


def bundle_for(
    model: str | os.PathLike[str], backend: str, asked: Keywords, speculative: bool = False, kinds: Sequence[str] = TEXT
) -> Bundle:
    """Open the bundle for `model`, exporting it if need be with the options `asked` for and those the run needs.

    A program takes its context when it opens, so for one of those the default export serves any `max_context`.
    """
    others = dict(asked)
    context = others.pop("max_context", None)
    if context and backend in ("auto", *WITH_PROGRAMS) and kernels.library() and not others.keys() & _WITHOUT_A_PROGRAM:
        bundle = located_for(model, backend, others, speculative, kinds).bundle
        program = bundle.manifest.program if runs_program(backend, bundle) else None
        if context <= (program.longest_context if program else bundle.manifest.max_context):
            return bundle.of_kind(*kinds)
    return located_for(model, backend, asked, speculative, kinds).bundle.of_kind(*kinds)


def located_for(
    model: str | os.PathLike[str], backend: str, asked: Keywords, speculative: bool = False, kinds: Sequence[str] = TEXT
) -> Located:
    """As `bundle_for`, but a new export has `max_context` in all its graphs. A bundle need not agree with it."""
    others = dict(asked)
    implied = {"target": implied_targets(backend), "speculative_tokens": DEFAULT_DRAFTS if speculative else 0}
    implied |= {"max_context": others.pop("max_context", None)}
    return locate_with_source(model, others, implied=implied, kinds=kinds)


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
        max_context: int | None = None,
        kv_cache: str | None = None,
        kv_cache_memory: int | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
        export_options: Keywords | None = None,
        kinds: Sequence[str] = TEXT,
    ) -> None:
        check_settings(backend, DEFAULT_SLOTS if slots is None else slots, threads, device)
        asked = {"max_context": max_context, **(export_options or {})}
        cache = Caching(asked["max_context"], kv_cache, kv_cache_memory).check()
        source = None if chat_template is None else template.read(chat_template)
        found = find_adapters(adapters, backend)
        bundle = bundle_for(model, backend, asked, speculate is not None, kinds)
        if ray is not None and not (bundle.manifest.ranks and isinstance(ray, str)):
            message = "ray takes a cluster's address, and only for a model with pipeline_parallel or tensor_parallel"
            raise ParameterError(message, field="ray")
        self.slots = slots or default_slots(backend, bundle, DEFAULT_SLOTS)
        backend = resolve_for_adapters(backend, bundle, self.slots) if found else backend
        self.adapters = tuple(found)  # their names
        self.bundle = as_opened(bundle, cache, backend, self.slots)
        self.manifest, self.preparation = self.bundle.manifest, Preparation(self.bundle, source)
        fitted = fit_adapters(found, bundle)
        setup = Setup(self.slots, threads, shares_cores=speculate not in (None, "lookup"), device=device, ray=ray)
        setup = setup._replace(cache=cache)
        drafter = None if speculate is None else open_drafter(speculate, bundle, backend, setup)
        setup = setup._replace(shares_cores=setup.shares_cores and drafter is not None, adapters=fitted)
        self.worker = Worker(Engine(backend, bundle, setup, prefix_cache, drafter))

    def jobs(self, prompt: Prompt, params: Any, caller: Caller | None = None) -> list[Job]:
        if getattr(params, "prompt_logprobs", None) is not None and not self.worker.engine.batch.backend.can_score:
            message = (
                "prompt_logprobs needs a scoring graph, and this bundle has none for this back end. Export it again, "
                "for TensorRT with --target tensorrt. An NPU and an attached model cannot score."
            )
            raise ParameterError(message, field="prompt_logprobs", code="unsupported_parameter")
        check_adapter(getattr(params, "adapter", None), self.adapters)
        jobs = self.preparation.jobs(prompt, params, self.slots, caller)
        if (length := jobs[0].request.prompt_length) > (longest := self.worker.engine.longest):
            message = f"the prompt has {length} tokens, and the cache has room for {longest}. {MORE_MEMORY}"
            raise ParameterError(message, field="prompt", code="context_length_exceeded")
        return jobs

    @contextmanager
    def running(self, jobs: list[Job]) -> Iterator[list[Job]]:
        """Run `jobs` while the block lasts. Leaving it cancels whatever has not finished."""
        try:
            self.worker.submit(jobs)
            yield jobs
        finally:
            self.worker.cancel(jobs)
