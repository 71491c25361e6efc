"""A user's own step of sampling, which is exported into the graph (see docs/guide/processors.md)."""

import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from qsample.errors import ParameterError
from qsample.params import BUILT_IN, NAMES, check_int, kinds
from qsample.processing import PROCESSED, RECENT, TOKEN_STATE, WITHOUT_A_CONTEXT, Processing
from qsample.signature import BY_TOKEN, STEP_STATUS, TARGET_IDS, sampler_signature

# The names that a setting cannot have, since its input would clash with one of ours.
_WHOLE = Processing(tuple(BUILT_IN)).added_to(sampler_signature(2, speculative=True, probs=True), 2)
_TAKEN = {*NAMES, RECENT, PROCESSED, *(port.name for port in (*_WHOLE.graph_inputs, *_WHOLE.graph_outputs))}
_TAKEN |= {TOKEN_STATE, STEP_STATUS, TARGET_IDS, *BY_TOKEN, "hidden_states", "runs", "sizes", "flat_ids"}


class LogitsProcessor(nn.Module):
    """Changes a model's logits before they are sampled. Define `forward(self, logits, recent, ...)` in a subclass.

    - `logits` is float32 [B, V], and `forward` returns the same shape.
    - `recent` is int64 [B, window]: the latest tokens, oldest first, with -1 before the sequence's start.
    - Each of `settings` is a further argument of that name, which is float32 [B, 1].

    A row of the result may depend only on the same row of the arguments.
    """

    settings: Mapping[str, float] = {}  # by name: the value for a request that does not give one
    window: int = 0  # how many of the latest tokens it sees

    if TYPE_CHECKING:

        def __call__(self, logits: Tensor, recent: Tensor, **settings: Any) -> Tensor: ...


class Chain(LogitsProcessor):
    """Several processors as one, in their order. Those that name the same setting share it."""

    def __init__(self, processors: Sequence[LogitsProcessor]) -> None:
        super().__init__()
        self.parts: Any = nn.ModuleList(processors)
        self.names = tuple(type(each).__name__ for each in processors)
        self.window = max(
            check_int(f"{name}.window", each.window, 0, WITHOUT_A_CONTEXT, field="processors")
            for name, each in zip(self.names, processors, strict=True)
        )
        settings: dict[str, float] = {}
        for name, each in zip(self.names, processors, strict=True):
            for key, neutral in kinds.SETTINGS.check(f"{name}.settings", each.settings).items():
                _check_name(key, name)
                if settings.setdefault(key, neutral) != neutral:
                    message = f"{name} shares the setting {key} with another processor, but not its neutral value"
                    raise ParameterError(message, field="processors")
            _check_forward(each, name)
        self.settings = kinds.SETTINGS.check("the processors' settings", settings)

    def forward(self, logits: Tensor, recent: Tensor, **settings: Tensor) -> Tensor:
        """`recent` is int32, and has at least one column."""
        for name, each in zip(self.names, self.parts, strict=True):  # the copies are for one that works in place
            own = {key: settings[key].clone() for key in each.settings}
            result = each(logits.clone(), recent[:, max(self.window, 1) - each.window :].long(), **own)
            if not isinstance(result, Tensor) or result.shape != logits.shape or result.dtype != logits.dtype:
                found = f"{result.dtype} {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
                raise TypeError(f"{name}.forward must return {logits.dtype} {list(logits.shape)}, and not {found}")
            logits = result
        return logits


class GraphOfChain(LogitsProcessor):
    """A `Chain` that has been exported. A subclass runs its graph."""

    def __init__(self, processing: Processing) -> None:
        super().__init__()
        self.names, self.settings, self.window = processing.own, processing.settings, processing.window


def combined(processors: Sequence[Any]) -> tuple[Processing, Chain | GraphOfChain | None]:
    """Sort a list of processors and built-in ones' names into what a sampler has, and one module for the former."""
    own = [each for each in processors if not isinstance(each, str) or each not in BUILT_IN]
    built_in = tuple(name for name in BUILT_IN if name in processors)
    for each in own:
        if not isinstance(each, LogitsProcessor):
            message = f"a processor must be a qsample.nn.LogitsProcessor or one of {', '.join(BUILT_IN)}"
            raise ParameterError(f"{message}, got {each!r:.60}", field="processors")
    if not own:
        return Processing(built_in), None
    chain = own[0] if len(own) == 1 and isinstance(own[0], Chain | GraphOfChain) else Chain(own)
    return Processing(built_in, chain.names, dict(chain.settings), chain.window), chain


def _check_forward(processor: LogitsProcessor, name: str) -> None:
    signature = inspect.signature(processor.forward)
    try:
        signature.bind("logits", "recent", **processor.settings)
        fits = type(processor).forward is not nn.Module.forward and next(iter(signature.parameters)) != "input_ids"
    except TypeError:
        fits = False
    if not fits:
        wanted = ", ".join(["self", "logits", "recent", *processor.settings])
        raise ParameterError(f"{name} must define forward({wanted})", field="processors")


def _check_name(name: str, owner: str) -> None:
    if not (name.isidentifier() and name.isascii()):
        raise ParameterError(f"{owner} has the setting {name!r:.60}, which is no plain name", field="processors")
    if name in _TAKEN or name.endswith("_out") or name.startswith(("key_cache", "value_cache", "stage_")):
        raise ParameterError(f"{owner} has the setting {name}, and qsample uses that name itself", field="processors")
