"""A loaded model: it turns prompts and parameters into jobs, and runs them. `LLM` and the commands are built on it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from qsample.backends import Setup, check_settings
from qsample.bundle import TOKENIZER
from qsample.errors import ParameterError
from qsample.params import SamplingParams, grammar_field
from qsample.runtime.bans import Bans
from qsample.runtime.beams import Search
from qsample.runtime.constraints import Constraints
from qsample.runtime.drafters import open_drafter
from qsample.runtime.engine import Engine
from qsample.runtime.grammar import Compiler, GrammarError
from qsample.runtime.locate import locate
from qsample.runtime.request import Request, check_ids, make_requests
from qsample.runtime.text import Text
from qsample.runtime.tokenizer import Tokenizer
from qsample.runtime.worker import Job, Worker

DEFAULT_SLOTS = 8
DEFAULT_DRAFTS = 8  # when speculation is asked of a model that has yet to be exported
Prompt = str | Sequence[int]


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
    ) -> None:
        check_settings(backend, DEFAULT_SLOTS if slots is None else slots, threads)
        options = {} if speculate is None else {"speculative_tokens": DEFAULT_DRAFTS}
        self.bundle = locate(model, **options).of_kind("model")
        self.manifest = self.bundle.manifest
        self.tokenizer = Tokenizer(self.bundle) if TOKENIZER in self.manifest.files else None
        self.slots = slots or self.manifest.options.batch_size or DEFAULT_SLOTS
        setup = Setup(self.slots, threads, shares_cores=speculate not in (None, "lookup"))
        drafter = None if speculate is None else open_drafter(speculate, self.bundle, backend, setup)
        self.worker = Worker(Engine(backend, self.bundle, setup, prefix_cache, drafter))

    def jobs(self, prompt: Prompt, params: Any) -> list[Job]:
        """The `n` jobs for one prompt. Those with a bad grammar have already failed, and will take no slot."""
        ids = self.needs_tokenizer().encode(prompt) if isinstance(prompt, str) else prompt
        ids = check_ids("the prompt", ids, self.manifest.vocab_size)
        if not ids:
            if self.manifest.generation.bos_token_id is None:
                raise ParameterError("the prompt is empty, and this model has no BOS token to start from")
            ids = [self.manifest.generation.bos_token_id]
        requests = make_requests(ids, SamplingParams() if params is None else params, self.manifest)
        if requests[0].params.stop:
            self.needs_tokenizer()
        self._constrain(requests)
        return [Job(request, Text(self.tokenizer, request) if self.tokenizer else None) for request in requests]

    @contextmanager
    def running(self, jobs: list[Job]) -> Iterator[list[Job]]:
        """Leaving the block cancels whatever has not finished."""
        try:
            self.worker.submit(jobs)
            yield jobs
        finally:
            self.worker.cancel(jobs)

    def needs_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ParameterError("this model came without a tokenizer, so it takes and gives token ids only")
        return self.tokenizer

    def _constrain(self, requests: list[Request]) -> None:
        params = requests[0].params
        bans = self._bans(params)
        if params.num_beams > self.slots:
            raise ParameterError(f"num_beams ({params.num_beams}) must not exceed slots ({self.slots})")
        if params.num_beams > 1:
            Search(requests, bans)
        elif bans or grammar_field(params):
            for request in requests:
                try:
                    grammar = self._compiler.start(params) if grammar_field(params) else None
                    request.constraints = Constraints(bans, grammar, request.prompt_length, self.manifest.vocab_size)
                except GrammarError as error:
                    for each in requests:
                        each.finish_reason, each.error = "error", str(error)
                    return

    def _bans(self, params: SamplingParams) -> Bans | None:
        if not (params.suppress_tokens or params.bad_words or params.no_repeat_ngram_size):
            return None
        vocab, words = self.manifest.vocab_size, []
        for word in params.bad_words or ():
            if isinstance(word, str):  # a word is another token after a space
                words += [
                    self.needs_tokenizer().encode_plain(form) for form in {word, word.lstrip(), f" {word.lstrip()}"}
                ]
            else:
                words.append(check_ids("bad_words", word, vocab))
        suppressed = check_ids("suppress_tokens", params.suppress_tokens or (), vocab)
        eos = self.manifest.generation.eos_token_ids
        return Bans(suppressed, filter(None, words), params.no_repeat_ngram_size or 0, eos)

    @cached_property
    def _compiler(self) -> Compiler:
        return Compiler(self.needs_tokenizer(), self.manifest)
