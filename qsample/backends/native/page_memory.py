"""A program's pages in host memory, laid out as kernels/chain/caches.h describes. Only what is written takes memory."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from qsample.backends.host import untouched_bytes
from qsample.backends.pages import PageGroup
from qsample.bundle.program import Settings
from qsample.kernels import GROUP, SEGMENT

SPARE_BYTES = 1 << 26  # of freed pages, which keep their memory since a fresh one is slow to write


class Heads(NamedTuple):
    """What the layers of a group have in common."""

    size: int
    window: int


class Placed(NamedTuple):
    """Where a layer's heads are in its group's pages."""

    group: int
    first_block: int


class PageMemory:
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
        self._shapes = [(count, SEGMENT * sum(self._position_bytes(heads))) for heads, count in self._blocks.items()]
        self.groups = [
            PageGroup(math.prod(shape), heads.window) for shape, heads in zip(self._shapes, self._blocks, strict=True)
        ]
        self.arrays: list[np.ndarray] = []  # by group: [pages, blocks, bytes]
        self._maps: list[mmap.mmap] = []
        self._spare: dict[tuple[int, int], int] = {}  # by group and page: its bytes

    def allocate(self, capacities: Sequence[int]) -> None:
        for pages, shape in zip(capacities, self._shapes, strict=True):
            self._maps.append(untouched_bytes(pages * math.prod(shape), "the cache", "kv_cache_memory"))
            self.arrays.append(np.frombuffer(self._maps[-1], np.uint8).reshape(pages, *shape))

    def copy_page(self, group: int, source: int, target: int, first: int, end: int) -> None:
        of_key, of_value, of_scales = self._position_bytes(list(self._blocks)[group])
        values, scales = SEGMENT * of_key, SEGMENT * (of_key + of_value)
        spans = [
            slice(first * of_key, -(-end // GROUP) * GROUP * of_key),
            slice(values + first * of_value, values + end * of_value),
            slice(scales, scales + SEGMENT * of_scales),
        ]
        for span in spans:
            self.arrays[group][target, :, span] = self.arrays[group][source, :, span]

    def take_page(self, group: int, page: int, will_fill: bool) -> None:
        """Huge pages make a long context quicker to read, and would make a page that is mostly empty cost in full."""
        self._spare.pop((group, page), None)
        self._advise("MADV_HUGEPAGE" if will_fill else "MADV_NOHUGEPAGE", group, page)

    def free_page(self, group: int, page: int) -> None:
        self._spare[group, page] = self.groups[group].page_bytes
        while sum(self._spare.values()) > SPARE_BYTES:
            oldest = next(iter(self._spare))
            del self._spare[oldest]
            self._advise("MADV_DONTNEED", *oldest)

    def _position_bytes(self, heads: Heads) -> tuple[int, int, int]:
        """What one position takes in a head: of its key, of its value, and of their scales."""
        return heads.size * self._item, -(-heads.size // GROUP) * GROUP * self._item, self._scale_bytes

    def _advise(self, advice: str, group: int, page: int) -> None:
        """Advise the system about its own pages that lie wholly within one of ours, if it takes such advice."""
        size = self.groups[group].page_bytes
        start, end = page * size + -page * size % mmap.PAGESIZE, (page + 1) * size // mmap.PAGESIZE * mmap.PAGESIZE
        if start < end and hasattr(mmap, advice):
            with suppress(OSError):
                self._maps[group].madvise(getattr(mmap, advice), start, end - start)
