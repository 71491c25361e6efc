"""Which tokens each slot's cache holds, so that a prompt which begins with them need not compute them again."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from qsample.bundle.layout import Layout
from qsample.runtime.request import Request
from qsample.runtime.whole_prompts import WholePrompts

MIN_REUSED = 16  # a prefix of fewer tokens is not worth a copy
MIN_OFFLOADED = 64  # a slot's cache is moved to a free slot only if this many tokens would otherwise be lost
CANDIDATES = 8  # how many of the oldest, and of the newest, slots with the same prefix are looked at


class Match(NamedTuple):
    slot: int
    length: int
    holder: Request | None = None


def common_length(a: Sequence[int], b: Sequence[int], limit: int) -> int:
    """How many of their first `limit` tokens two sequences share."""
    lengths = range(1, min(limit, len(a), len(b)) + 1)
    return bisect_left(lengths, True, key=lambda length: a[:length] != b[:length])


def _alike_until(holder: Request, request: Request, limit: int) -> int:
    """The position, up to `limit`, before which equal tokens give the two requests equal caches."""
    is_one_model = holder.params.adapter == request.params.adapter
    return holder.images.first_difference(request.images, limit) if is_one_model else 0


def _can_lead(holder: Request, request: Request, length: int) -> bool:
    """Whether `holder` is reading the request's first `length` tokens, and awaits no image that the request lacks."""
    end = max(length, holder.images.tiles[-1].end) if holder.awaits_images else length
    is_reading = holder.in_prompt and holder.leader is None and holder.tokens[:length] == request.tokens[:length]
    return is_reading and _alike_until(holder, request, end) == end


def _scores_enough(holder: Request, request: Request) -> bool:
    theirs, wanted = holder.params.prompt_logprobs, request.params.prompt_logprobs or 0
    return not request.lacks_scores or (theirs is not None and theirs >= wanted)


def _reusable(holder: Request, request: Request, common: int) -> int:
    """How many of `common` shared tokens may be skipped. A request that wants scores skips only scored ones."""
    if not request.lacks_scores:
        return common
    return min(common - 1, len(holder.scores)) if _scores_enough(holder, request) else 0


def _more_keys(request: Request, keys: list[int], length: int) -> Iterator[int]:
    """Extend `keys` to cover `length` tokens. Each key hashes the scope, the adapter and a prefix of whole blocks."""
    for end in range((len(keys) + 1) * MIN_REUSED, length + 1, MIN_REUSED):
        block = *request.tokens[end - MIN_REUSED : end], *request.images.beginning_within(end - MIN_REUSED, end)
        keys.append(hash((keys[-1] if keys else (request.caller.scope, request.params.adapter), *block)))
        yield keys[-1]


class Prefixes:
    """An index of each slot's cached tokens: those that its last request was fed, even after that has ended."""

    def __init__(self, slots: int, enabled: bool, layout: Layout) -> None:
        self._layout = layout
        self._holders: list[Request | None] = [None] * slots
        self._enabled = enabled
        self._keys: list[list[int]] = [[] for _ in range(slots)]
        # The slots with each key, oldest first; only a hint of where to look.
        self._slots: dict[int, dict[int, None]] = {}
        self._whole_prompts = WholePrompts()

    def hold(self, slot: int, request: Request | None) -> None:
        for key in self._keys[slot]:
            self._slots[key].pop(slot)
            if not self._slots[key]:
                del self._slots[key]
        self._holders[slot], self._keys[slot] = request, []
        self._whole_prompts.hold(slot, request if self._enabled else None)
        self.note_tokens(slot)

    def note_tokens(self, slot: int) -> None:
        """Index any tokens that the slot's request has gained."""
        holder = self._holders[slot]
        if holder is not None and self._enabled:
            for key in _more_keys(holder, self._keys[slot], len(holder.tokens)):
                self._slots.setdefault(key, {})[slot] = None

    def holder(self, slot: int) -> Request | None:
        """The request whose tokens the slot's cache holds, if another may reuse them."""
        return self._holders[slot] if self._enabled else None

    def move(self, source: int, target: int) -> None:
        self.hold(target, self._holders[source])
        self.hold(source, None)

    def best(self, request: Request, near: int) -> Match:
        """The slot that holds most of the prompt, preferring `near`. The last token is always left to be fed."""
        found, limit = Match(near, 0), len(request.tokens) - 1
        keys = list(_more_keys(request, [], limit)) if self._enabled else []
        for blocks, key in reversed(list(enumerate(keys, 1))):
            for slot in self._candidates(key, request, first=[near]):
                found = self._longer(found, slot, request, limit)
            if found.length >= blocks * MIN_REUSED:
                break
        for slot, known in self._whole_prompts.known_to(request):
            found = self._longer(found, slot, request, min(limit, known))
        return found

    def leader(self, request: Request) -> Request | None:
        """A running request that is about to compute much more of this prompt than `request` has."""
        length = request.fed + MIN_REUSED
        if not (self._enabled and self._layout.can_rewind) or length >= request.prompt_length:
            return None
        *_, key = _more_keys(request, [], length)
        for slot in chain(self._candidates(key, request), dict(self._whole_prompts.known_to(request))):
            holder = self._holders[slot]
            if holder is None or holder is request:
                continue
            if _can_lead(holder, request, length):
                return holder if _scores_enough(holder, request) else None
        return None

    def offload_target(self, slot: int, successor: Request, free: range) -> int | None:
        """The free slot to move the cache of `slot` to before `successor` arrives, if that cache is worth keeping."""
        holder = self._holders[slot]
        if holder is None or not (free and self._enabled):
            return None
        # Whether a cache is kept can be seen later, so it must not depend on the tokens of another scope.
        is_shared = holder.caller.scope == successor.caller.scope
        if holder.fed - common_length(holder.tokens, successor.tokens, holder.fed if is_shared else 0) < MIN_OFFLOADED:
            return None
        oldest = min(reversed(free), key=self._age)  # the highest slots are the last to be needed
        return oldest if self._age(oldest) < holder.arrival else None

    def _longer(self, found: Match, slot: int, request: Request, limit: int) -> Match:
        """The longer of `found` and what `slot` holds of the request's first `limit` tokens."""
        holder = self._holders[slot]
        if holder is None or holder is request:
            return found
        to_beat = max(found.length, MIN_REUSED - 1)
        most = _alike_until(holder, request, min(holder.fed, len(holder.tokens), limit))
        if to_beat < most and holder.tokens[to_beat] == request.tokens[to_beat]:
            length = _reusable(holder, request, common_length(holder.tokens, request.tokens, most))
            if length > to_beat and length >= self._layout.earliest(holder.reach):
                return Match(slot, length, holder)
        return found

    def _candidates(self, key: int, request: Request, first: Sequence[int] = ()) -> Iterator[int]:
        """Slots in the request's scope that may begin with the tokens of `key`."""
        if slots := self._slots.get(key):
            for slot in dict.fromkeys(chain(first, islice(slots, CANDIDATES), islice(reversed(slots), CANDIDATES))):
                if (holder := self._holders[slot]) is not None and holder.caller.scope == request.caller.scope:
                    yield slot

    def _age(self, slot: int) -> int:
        holder = self._holders[slot]
        return -1 if holder is None else holder.arrival
