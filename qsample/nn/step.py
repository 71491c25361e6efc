"""The state that one forward pass's layers share. It is a context, since not every model passes keywords on."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from torch import Tensor, nn

from qsample.signature import CrossAttentionCache, LayerState

_current: ContextVar["Step | None"] = ContextVar("step", default=None)


@dataclass
class Step:
    start: Tensor  # [B] int64
    counts: Tensor  # [B, 1]: how many of a row's tokens are real
    positions: Tensor  # [B, S]
    context: int  # the model's own, which may be longer than the caches
    capacity: int  # C
    state: list[Tensor]  # in the order in which the layers come for it; empty when probing
    remaining: Tensor | None = None  # [B, S, 1]: the input of that name, if an image's tokens see its later ones
    # The state claimed so far, each with its layer's settings.
    met: list[tuple[LayerState, tuple[object, ...]]] = field(default_factory=list)
    cross_attention: dict[nn.Module, CrossAttentionCache] = field(default_factory=dict)  # by the layer's module
    masks: dict[tuple[int | None, bool], Tensor] = field(default_factory=dict)
    hidden: list[Tensor] = field(default_factory=list)  # the head's input [B, S, H], once the last layer has run

    @property
    def is_probing(self) -> bool:
        """Whether this pass only asks each layer what state it needs, so that any result of the right shape will do."""
        return not self.state

    @property
    def claimed(self) -> int:
        return sum(kind.tensors for kind, _ in self.met)

    def claim(self, kind: LayerState, *settings: object) -> int:
        """Register the next layer's state, and return its index in `state`."""
        self.met.append((kind, settings))
        return self.claimed - kind.tensors

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


def running_step() -> Step:
    """The current step, for code that only ever runs within one."""
    step = _current.get()
    assert step is not None
    return step


def current_step() -> Step | None:
    return _current.get()
