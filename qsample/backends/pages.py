"""The pool of a paged back end: which pages each slot has, and which of them it shares. No memory is touched here.

A page holds one segment of positions, for all the layers of a group. Slots that begin alike share pages. A slot
that is about to write to a shared one gets a page of its own for the rest of that segment, and keeps the other for the
groups of positions before. So a table has three numbers for a segment: the page, the earlier page and the split.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from qsample.errors import QsampleError
from qsample.kernels import GROUP, SEGMENT
from qsample.signature import MAX_CHUNK, MAX_DRAFTS

SPLIT = 2  # its place in an entry, after the two pages
NONE = -1  # in a table, where a slot has no page
_EMPTY = (NONE, NONE, 0)
KEPT_BEHIND = MAX_CHUNK  # the positions before a window that stay, so that a slot can go back that far
MORE_MEMORY = "Give it more with --kv-cache-memory, or make it smaller with --kv-cache."


class PoolIsDry(QsampleError):
    def __init__(self) -> None:
        super().__init__(f"the cache has no room for these tokens. {MORE_MEMORY}", code="cache_full")


class PageGroup(NamedTuple):
    """Layers whose caches have one shape and one window."""

    page_bytes: int
    window: int  # or 0

    def most_pages(self, length: int) -> int:
        """The most pages that a slot holds at once on its way to `length` tokens."""
        whole, span = _segments(length), self.window + KEPT_BEHIND + MAX_CHUNK + MAX_DRAFTS
        return min(whole, _segments(span) + 1) if self.window else whole


class Memory(Protocol):
    """Where the pages are."""

    def copy_page(self, group: int, source: int, target: int, first: int, end: int) -> None:
        """Copy the positions from `first`, which is whole groups, to `end`, and the scales of all."""

    def take_page(self, group: int, page: int, will_fill: bool) -> None:
        """The page is about to be written, and perhaps all of it."""

    def free_page(self, group: int, page: int) -> None: ...


def _segments(length: int) -> int:
    return -(-length // SEGMENT)


def pages_in(entries: np.ndarray) -> list[int]:
    """The pages that some entries of a table name."""
    pages = entries[..., :SPLIT]
    return pages[pages != NONE].tolist()


def capacities(groups: Sequence[PageGroup], slots: int, context: int, budget: int) -> list[int]:
    """The most pages that each group can ever have in use."""
    return [min(budget // group.page_bytes, 2 * slots * group.most_pages(context)) for group in groups]


class Pool:
    def __init__(self, groups: Sequence[PageGroup], slots: int, context: int, budget: int, memory: Memory) -> None:
        """The groups share `budget` bytes."""
        self.groups, self.budget, self.used, self._memory = groups, budget, 0, memory
        self.tables = [np.full((slots, _segments(context), 3), _EMPTY, np.int32) for _ in groups]
        self.gained: set[int] = set()  # the slots whose tables have new pages, for whoever keeps a copy to clear
        self._users: list[dict[int, int]] = [{} for _ in groups]  # by page in use: how many slots have it
        self._free: list[list[int]] = [[] for _ in groups]  # the pages that have been in use before
        self._writable: dict[int, tuple[int, int]] = {}  # by slot: positions that it may write as its pages are

        def fits(length: int) -> bool:
            return sum(group.most_pages(length) * group.page_bytes for group in groups) <= budget

        lengths = (min(length, context) for length in range(_segments(context) * SEGMENT, 0, -SEGMENT))
        self.longest = next(filter(fits, lengths), 0)  # the most tokens of a request that has the pool to itself

    def reserve(self, slot: int, start: int, end: int, known: int = 0) -> bool:
        """Let a slot write the positions from `start` to `end`, or return False if the pool has too little left.

        `known` is how many tokens it will have in any case. Their pages are taken now, so that a prompt which cannot
        finish does not begin. The slot loses what it has beyond those, and what lies behind a window.
        """
        first, last = self._writable.get(slot, (0, 0))
        if first <= start and end <= last:
            return True
        wanted, lasts = [], []
        for index, group in enumerate(self.groups):
            segments = range(start // SEGMENT, _segments(end if group.window else max(end, known)))
            self._drop(index, slot, slice(segments.stop, None))
            if group.window:
                self._drop(index, slot, slice(max(0, start - group.window - KEPT_BEHIND) // SEGMENT))
            entries = self.tables[index][slot, segments.start : segments.stop].tolist()
            wanted += [
                (index, segment)
                for segment, (page, _, split) in zip(segments, entries, strict=True)
                if self._users[index].get(page) != 1 or split > max(0, start - segment * SEGMENT)
            ]
            lasts.append(segments.stop * SEGMENT)
        self._writable.pop(slot, None)
        if self.used + sum(self.groups[index].page_bytes for index, _ in wanted) > self.budget:
            return False
        for index, segment in wanted:
            self._renew(index, slot, segment, start - segment * SEGMENT, (segment + 1) * SEGMENT <= max(end, known))
        self._writable[slot] = start, min(lasts, default=end)
        return True

    def share(self, source: int, target: int, length: int) -> None:
        """Give `target` the pages of the first `length` positions of `source`, in place of its own."""
        self.release(target)
        self._writable.pop(source, None)
        self.gained.add(target)
        for table, users in zip(self.tables, self._users, strict=True):
            entries = table[target, : _segments(length)] = table[source, : _segments(length)]
            for page in pages_in(entries):
                users[page] += 1

    def release(self, slot: int, keep: int = 0) -> None:
        """Take a slot's pages, but for those of its first `keep` positions."""
        self._writable.pop(slot, None)
        for index in range(len(self.groups)):
            self._drop(index, slot, slice(_segments(keep), None))

    def held_by(self, slot: int) -> int:
        """The bytes of a slot's pages, shared or not."""
        counts = (len(pages_in(table[slot])) for table in self.tables)
        return sum(count * group.page_bytes for count, group in zip(counts, self.groups, strict=True))

    def _renew(self, index: int, slot: int, segment: int, kept: int, will_fill: bool) -> None:
        """Give a slot a page of its own for a segment, with the first `kept` positions of any that it has."""
        users, free, table = self._users[index], self._free[index], self.tables[index]
        page, (old, earlier, split) = free.pop() if free else len(users), table[slot, segment].tolist()
        users[page] = 1
        self.used += self.groups[index].page_bytes
        self._memory.take_page(index, page, will_fill and kept <= 0)
        entry: tuple[int, int, int] = (page, NONE, 0)
        if old != NONE and kept > 0:
            if not split:
                earlier, split = old, SEGMENT
            if kept < split:  # all that it keeps is in one page, of which it copies only the last group
                old, split = earlier, kept // GROUP * GROUP
            self._memory.copy_page(index, old, page, split, kept)
            if split:
                users[earlier] += 1
                entry = (page, earlier, split)
        self._drop(index, slot, slice(segment, segment + 1))
        table[slot, segment] = entry
        self.gained.add(slot)

    def _drop(self, index: int, slot: int, segments: slice) -> None:
        entries, users = self.tables[index][slot, segments], self._users[index]
        for page in reversed(pages_in(entries)):
            users[page] -= 1
            if not users[page]:
                del users[page]
                self._free[index].append(page)
                self.used -= self.groups[index].page_bytes
                self._memory.free_page(index, page)
        entries[:] = _EMPTY
