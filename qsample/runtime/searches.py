"""The beam searches in progress. To the engine their beams are only requests."""

from collections import Counter

from qsample.runtime.beams import Search
from qsample.runtime.engine import Engine, Notify
from qsample.runtime.request import Request


class Searches:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._searches: dict[Request, Search] = {}  # by beam

    def add(self, search: Search) -> None:
        """Start a search, unless it has begun already: each of its `n` jobs adds it."""
        if search.beams[0] not in self._searches:
            for beam in search.beams:
                self._searches[beam] = search
                self._engine.add(beam)

    def advance(self, notify: Notify) -> None:
        """Advance the searches after a step of the engine, calling `notify` for each request that this finishes."""
        if not self._searches:
            return
        finished = []
        slots_held = Counter(self._searches[beam] for beam in self._engine.live if beam in self._searches)
        for search, held in slots_held.items():
            unfinished = [request for request in search.requests if not request.finish_reason]
            failures = [beam.failure for beam in search.beams if beam.failure]
            if failures:
                search.fail(failures[0])
            elif held == len(search.beams) and search.is_ready:
                search.advance(self._engine.fork)
            finished += [request for request in unfinished if request.finish_reason]
        if finished:
            self.release_finished()
        for request in finished:
            notify(request)

    def release_finished(self) -> None:
        """Free the slots of each search whose results nobody waits for any more."""
        beams = [beam for beam, search in self._searches.items() if search.is_finished]
        for beam in beams:
            del self._searches[beam]
        self._engine.cancel(beams)
