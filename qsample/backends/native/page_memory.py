"""A program's pages in host memory. Only what is written takes memory."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from qsample.backends.host import untouched_bytes
from qsample.backends.page_layout import PageLayout
from qsample.kernels import GROUP, SEGMENT

SPARE_BYTES = 1 << 26  # of freed pages, which keep their memory since a fresh one is slow to write


class PageMemory:
    def __init__(self, layout: PageLayout) -> None:
        self._layout, self.groups = layout, layout.groups
        self.arrays: list[np.ndarray] = []  # by group: [pages, blocks, bytes]
        self._maps: list[mmap.mmap] = []
        self._spare: dict[tuple[int, int], int] = {}  # by group and page: its bytes

    def allocate(self, capacities: Sequence[int]) -> None:
        for pages, shape in zip(capacities, self._layout.shapes, strict=True):
            self._maps.append(untouched_bytes(pages * math.prod(shape), "the cache", "kv_cache_memory"))
            self.arrays.append(np.frombuffer(self._maps[-1], np.uint8).reshape(pages, *shape))

    def copy_page(self, group: int, source: int, target: int, first: int, end: int) -> None:
        of_key, of_value, of_scales = self._layout.position_bytes(group)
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

    def _advise(self, advice: str, group: int, page: int) -> None:
        """Advise the system about its own pages that lie wholly within one of ours, if it takes such advice."""
        size = self.groups[group].page_bytes
        start, end = page * size + -page * size % mmap.PAGESIZE, (page + 1) * size // mmap.PAGESIZE * mmap.PAGESIZE
        if start < end and hasattr(mmap, advice):
            with suppress(OSError):
                self._maps[group].madvise(getattr(mmap, advice), start, end - start)
