"""The requests that wait for a slot. Each caller has a line of its own, and the lines take turns."""

from collections import Counter, deque
from collections.abc import Iterable

from qsample.runtime.callers import Caller
from qsample.runtime.request import Request


class Waiting:
    def __init__(self) -> None:
        self._lines: dict[Caller, deque[Request]] = {}  # no line is empty, and the one served last is at the end
        # Beams of the searches that have begun. They go first: a search cannot advance until every beam has a slot,
        # so two searches that each held some could wait for each other for ever.
        self._beams: deque[Request] = deque()

    def __len__(self) -> int:
        return len(self._beams) + sum(map(len, self._lines.values()))

    def __bool__(self) -> bool:
        return bool(self._beams or self._lines)

    def add(self, request: Request) -> None:
        self._lines.setdefault(request.caller, deque()).append(request)

    def put_back(self, request: Request) -> None:
        """Queue a request that has lost its slot, ahead of its caller's others."""
        line = self._beams if request.is_beam else self._lines.setdefault(request.caller, deque())
        line.appendleft(request)

    def take(self, held: Counter[Caller]) -> Request:
        """The next request of the caller who holds the fewest slots."""
        if self._beams:
            return self._beams.popleft()
        return self.take_from(min(self._lines, key=held.__getitem__))

    def take_from(self, caller: Caller) -> Request:
        line = self._lines.pop(caller)
        request = line.popleft()
        while line and request.is_beam and line[0].arrival == request.arrival:  # the other beams of its search
            self._beams.append(line.popleft())
        if line:
            self._lines[caller] = line
        return request

    def left_out(self, held: Counter[Caller]) -> list[Request]:
        """The next request of each caller who holds no slot, and could run with one."""
        return [line[0] for caller, line in self._lines.items() if not (held[caller] or line[0].is_beam)]

    def has_sibling_beam(self, beam: Request) -> bool:
        """Whether another beam of the same search is waiting for a slot, which stalls that search."""
        return any(other.arrival == beam.arrival for other in self._beams)

    def drop_finished(self) -> None:
        self._beams = _unfinished(self._beams)
        self._lines = {caller: kept for caller, line in self._lines.items() if (kept := _unfinished(line))}

    def count_unfinished(self) -> int:
        """How many unfinished requests are waiting. It reads copies, so any thread may call it."""
        return sum(len(_unfinished(line.copy())) for line in [self._beams, *self._lines.copy().values()])


def _unfinished(requests: Iterable[Request]) -> deque[Request]:
    return deque(request for request in requests if not request.finish_reason)
