"""A program's pages in the GPU's memory, with a copy of the pool's tables."""

from collections.abc import Sequence

import numpy as np

from qsample.backends import pages
from qsample.backends.native_cuda.gpu import Gpu
from qsample.backends.native_cuda.launches import Buffer, divide_up
from qsample.backends.native_cuda.layers import ENTRY_BYTES
from qsample.kernels import SEGMENT


class PageMemory:
    def __init__(self, gpu: Gpu, groups: Sequence[pages.PageGroup], slots: int, context: int) -> None:
        self._gpu, self._sizes = gpu, (groups, slots, context)
        self.pages = [Buffer(group.page_bytes) for group in groups]
        self.tables = [gpu.buffer(ENTRY_BYTES * divide_up(context, SEGMENT), slots) for _ in groups]

    def open_pool(self, most_bytes: int) -> pages.Pool:
        """Each group's memory is taken now, and is its own. So their common budget is the most that fits them all."""
        groups, slots, context = self._sizes
        counts, budget = pages.capacities(groups, slots, context, most_bytes), most_bytes
        needs = sorted(count * group.page_bytes for count, group in zip(counts, groups, strict=True))
        if sum(needs) > most_bytes:
            budget = max((most_bytes - sum(needs[:met])) // (len(needs) - met) for met in range(len(needs)))
        pool = pages.Pool(groups, slots, context, budget, self)
        for buffer, count in zip(self.pages, pages.capacities(groups, slots, context, budget), strict=True):
            buffer.rows, buffer.address = count, self._gpu.allocate(count * buffer.row_bytes, zeroed=False)
        return pool

    def send_tables(self, pool: pages.Pool) -> None:
        """Upload the rows that have gained pages. A missing page becomes one that can at least be read."""
        while pool.gained:
            slot = pool.gained.pop()
            for buffer, table in zip(self.tables, pool.tables, strict=True):
                self._gpu.send(buffer.address + slot * buffer.row_bytes, np.maximum(table[slot], 0))

    def copy_page(self, group: int, source: int, target: int, first: int, end: int) -> None:
        """One copy of the whole page is quicker than one for each head."""
        with self._gpu.current():
            self._gpu.copy_row(self.pages[group], source, target)

    def take_page(self, group: int, page: int, will_fill: bool) -> None:
        """The memory is there already."""

    def free_page(self, group: int, page: int) -> None:
        """The memory stays in the pool."""
