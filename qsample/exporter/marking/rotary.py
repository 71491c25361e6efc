"""Find a model's rotary embedding, and tabulate it for every position.

In transformers, a module turns positions into angles, and a function beside the model applies them. In a trace the
module's results are looked up in a table, so no runtime computes a sine: those of float16 and of WebGPU are too coarse
for large angles, and ONNX Runtime's differ in the last bit from one batch to another. The function becomes a marker.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from qsample.nn import markers
from qsample.nn.lm import Decoder
from qsample.nn.step import running_step

TRIED_POSITIONS = 8


class _Rotation(NamedTuple):
    """What one of the model's functions does to a query or a key."""

    heads_first: bool  # its argument is [B, heads, S, size], and not [B, S, heads, size]
    interleaved: bool
    regrouped: bool  # it takes interleaved pairs and returns them as two halves, as DeepSeek's does
    cos: Tensor
    sin: Tensor

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        x = x.transpose(1, 2) if self.heads_first else x
        x = torch.cat([x[..., ::2], x[..., 1::2]], -1) if self.regrouped else x
        x = markers.rotate(x, positions, self.cos, self.sin, self.interleaved)
        return x.transpose(1, 2) if self.heads_first else x


def _find_rotation(run: Callable[[Tensor], Tensor], size: int, angles: Tensor) -> _Rotation | None:
    """`run` applies the model's function to heads of `size` at the first positions, as many as it is given."""
    capacity, width = angles.shape[1:]

    def measure(heads_first: bool, half: int, interleaved: bool, regrouped: bool, count: int) -> _Rotation:
        """A pair that is (1, 0) is turned into the cosine and the sine of its angle."""
        unit = torch.zeros((1, 1, count, size) if heads_first else (1, count, 1, size))
        unit[..., markers.rotated_columns(half, interleaved or regrouped)[0]] = 1
        turned = run(unit).view(count, size)
        cos, sin = (turned[:, columns].contiguous() for columns in markers.rotated_columns(half, interleaved))
        return _Rotation(heads_first, interleaved, regrouped, cos, sin)

    x = torch.randn(1, TRIED_POSITIONS, 1, size, generator=torch.Generator().manual_seed(0))
    layouts = [(False, False), (True, False), (False, True)]
    for heads_first, half, layout in product((True, False), (width // 2, width), layouts):
        given, positions = x.transpose(1, 2) if heads_first else x, torch.arange(TRIED_POSITIONS)[None]
        with suppress(RuntimeError):  # the shapes do not fit this form
            tried = measure(heads_first, half, *layout, TRIED_POSITIONS)
            if torch.allclose(tried(given, positions), run(given), atol=1e-5):
                return measure(heads_first, half, *layout, capacity)
    return None


def _is_heads(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.ndim == 4


class RotaryMarker:
    """Learns a decoder's rotations from one eager run. Within `marking`, a trace then has markers for them."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._tables: dict[tuple[Any, ...], Any] = {}  # by module and kind of layer: its results for all C positions
        self._sources: dict[Tensor, Tensor] = {}  # by each result that a module has given: the table that it is from
        self._by_tables: dict[tuple[Any, ...], _Rotation | None] = {}  # so that layers share a rotation's tables
        self._by_layer: dict[tuple[Any, ...], _Rotation | None] = {}
        with self.marking():
            decoder.probe()

    def frequencies(self) -> list[float]:
        """The frequencies that the model's modules hold. Each column of a table should be made from one of them."""
        buffers = (each for module in self._decoder.rotaries for each in module.named_buffers())
        return sorted({value for name, held in buffers if "inv_freq" in name for value in held.flatten().tolist()})

    @contextmanager
    def marking(self) -> Iterator[None]:
        files = {sys.modules[type(module).__module__] for module in self._decoder.model.modules()}
        with ExitStack() as stack:
            for module in self._decoder.rotaries:
                stack.enter_context(patch.object(module, "forward", partial(self._look_up, module, module.forward)))
            for file in files:
                for name in [name for name in vars(file) if name.startswith("apply_rotary")]:
                    stack.enter_context(patch.object(file, name, partial(self._apply, getattr(file, name))))
            yield

    def _look_up(self, module: nn.Module, forward: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        key = (module, *(each for each in (*args, *kwargs.values()) if isinstance(each, str)))
        if key not in self._tables:  # this is the eager run, at position 0
            every = torch.arange(self._decoder.capacity)
            args, kwargs = pytree.tree_map_only(Tensor, lambda start: start + every, (args, kwargs))
            self._tables[key] = forward(x.float(), *args, **kwargs)

        positions = running_step().positions

        def rows(table: Tensor) -> Tensor:
            # ONNX has no complex numbers, so such a table can only be read by a function that becomes a marker.
            found = table[:, :1] if table.is_complex() else nn.functional.embedding(positions, table[0]).to(x.dtype)
            self._sources[found] = table
            return found

        return pytree.tree_map(rows, self._tables[key])

    def _apply(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        heads, step = [each for each in pytree.tree_leaves((args, kwargs)) if _is_heads(each)], running_step()
        layer = (function, step.claimed, *(x.shape[3] for x in heads))  # no two layers have claimed the same state
        if step.is_probing and heads:
            self._by_layer[layer] = self._learn(function, heads[0].shape[3], (args, kwargs))
        if (rotation := self._by_layer.get(layer)) is None:
            return function(*args, **kwargs)
        results = tuple(rotation(x, step.positions) for x in heads)
        return results if len(results) > 1 else results[0]

    def _learn(self, function: Callable[..., Any], size: int, arguments: Any) -> _Rotation | None:
        def run(x: Tensor) -> Tensor:
            def swap(given: Tensor) -> Tensor:
                return self._sources[given][:, : x.shape[1] * x.shape[2]] if given in self._sources else x

            args, kwargs = pytree.tree_map_only(Tensor, swap, arguments)
            return pytree.tree_leaves(function(*args, **kwargs))[0]

        tables = [self._sources[each] for each in pytree.tree_leaves(arguments) if each in self._sources]
        key = (function, size, *map(id, tables))
        if key not in self._by_tables:
            self._by_tables[key] = _find_rotation(run, size, tables[0]) if tables else None
        return self._by_tables[key]
