"""Where each layer of a program keeps its heads in the pages, as kernels/chain/caches.h describes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qsample.backends.pages import PageGroup
from qsample.bundle.program import Settings
from qsample.kernels import GROUP, SEGMENT


class Heads(NamedTuple):
    """What the layers of a group have in common."""

    size: int
    window: int


class Placed(NamedTuple):
    """Where a layer's heads are in its group's pages."""

    group: int
    first_block: int


class PageLayout:
    def __init__(self, operations: Sequence[Settings], first_result: int, cache_type: str) -> None:
        """Lay out the caches of a program's attention. `first_result` is the operand that its first operation makes."""
        layers: dict[int, Any] = {at: each for at, each in enumerate(operations) if each.get("kind") == "attention"}
        windows = {at: layer.get("window", 0) for at, layer in layers.items() if "writer" not in layer}
        for layer in layers.values():
            if (writer := layer.get("writer", 0) - first_result) in windows and windows[writer] != layer.get(
                "window", 0
            ):
                windows[writer] = 0  # its readers look further back, or less far
        self._blocks: dict[Heads, int] = {}
        self.places: dict[int, Placed] = {}  # by operation
        for at, window in windows.items():
            heads = Heads(int(layers[at]["size"]), int(window))
            first = self._blocks.setdefault(heads, 0)
            self._blocks[heads] += int(layers[at]["kv_heads"])
            self.places[at] = Placed(list(self._blocks).index(heads), first)

        self._item, self._scale_bytes = np.dtype(cache_type).itemsize, 2 * 4 * (cache_type == "int8")
        self.cache_type = cache_type
        # By group: the blocks of a page, and the bytes of a block.
        self.shapes = [
            (count, SEGMENT * sum(self.position_bytes(group))) for group, count in enumerate(self._blocks.values())
        ]
        self.groups = [
            PageGroup(math.prod(shape), heads.window) for shape, heads in zip(self.shapes, self._blocks, strict=True)
        ]

    def position_bytes(self, group: int) -> tuple[int, int, int]:
        """What one position takes in a head: of its key, of its value, and of their scales."""
        heads = list(self._blocks)[group]
        return heads.size * self._item, -(-heads.size // GROUP) * GROUP * self._item, self._scale_bytes
