"""Drafters guess a request's next tokens. A guess can only change the speed: every token is still the model's own."""

import os
import warnings
from collections.abc import Sequence
from typing import Protocol

from qsample.backends import Setup, runs_program
from qsample.backends.caching import Caching
from qsample.bundle import MTP, TOKENIZER, Bundle
from qsample.errors import ParameterError
from qsample.runtime.drafters.lookup import LookupDrafter
from qsample.runtime.drafters.model import ModelDrafter
from qsample.runtime.drafters.mtp import MtpDrafter
from qsample.runtime.request import Request
from qsample.store.locate import locate
from qsample.text.tokenizer import Tokenizer

SHARE = 0.25  # the most memory that a drafter's own cache may take, as a share of the model's


class Drafter(Protocol):
    def confidence(self, request: Request) -> float:
        """The prior probability that the request's next draft is accepted, or 0 if there is no draft."""

    def backlog(self, request: Request) -> int:
        """How many of the request's tokens the drafter must read first, or 0 if they are too few to cost time."""

    def propose(self, rows: Sequence[int], requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        """Draft up to `counts[i]` tokens to follow the request in each of the slots `rows`."""


def open_drafter(speculate: str | os.PathLike[str], target: Bundle, backend: str, setup: Setup) -> Drafter | None:
    if _is_recurrent(target, "this model"):
        return None
    if not target.manifest.options.speculative_tokens:
        raise ParameterError(
            "speculate needs a bundle that can verify drafts: export with --speculative-tokens N", field="speculate"
        )
    if speculate == "lookup":
        return LookupDrafter()
    if speculate == MTP:
        if not target.manifest.signature.has_hidden_states:
            raise ParameterError(
                "speculate is 'mtp', but this model's checkpoint has no multi-token-prediction head", field="speculate"
            )
        head = Bundle(target.path / MTP).of_kind(MTP)
        return MtpDrafter(backend, head, _with_its_own_cache(setup, backend, head))
    draft = locate(speculate).of_kind("model")
    if draft.manifest.options.prefill_length is not None:
        raise ParameterError(
            f"speculate: the draft model {draft.path} must not be exported with --prefill-length", field="speculate"
        )
    if _vocabulary(draft) != _vocabulary(target):
        raise ParameterError(
            f"speculate: the draft model {draft.path} has another tokenizer than {target.path}", field="speculate"
        )
    if _is_recurrent(draft, "the draft model"):
        return None
    return ModelDrafter(backend, draft, _with_its_own_cache(setup, backend, draft))


def _with_its_own_cache(setup: Setup, backend: str, drafter: Bundle) -> Setup:
    asked = setup.cache.kv_cache_memory if runs_program(backend, drafter, setup.slots) else None
    return setup._replace(
        cache=Caching(kv_cache_memory=asked and asked * SHARE), memory_share=setup.memory_share * SHARE
    )


def _vocabulary(bundle: Bundle) -> dict[str, int] | int:
    """A bundle's vocabulary, or only its size if the bundle has no tokenizer."""
    return Tokenizer(bundle).vocabulary() if TOKENIZER in bundle.manifest.files else bundle.manifest.num_valid


def _is_recurrent(bundle: Bundle, name: str) -> bool:
    if is_recurrent := bundle.manifest.signature.is_recurrent:
        warnings.warn(f"speculation is off: the recurrent state of {name} cannot take a draft back", stacklevel=4)
    return is_recurrent
