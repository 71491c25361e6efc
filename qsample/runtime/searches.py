"""The beam searches in progress. To the engine their beams are only requests."""

from qsample.runtime.beams import Search
from qsample.runtime.engine import Engine, Notify


class Searches:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._searches: dict[Search, None] = {}  # in order of arrival

    def add(self, search: Search) -> None:
        """Each of a search's `n` jobs brings it, and only the first starts it."""
        if search not in self._searches:
            self._searches[search] = None
            for beam in search.beams:
                self._engine.add(beam)

    def advance(self, notify: Notify) -> None:
        """After a step of the engine. `notify` hears of each of the callers' requests that this finishes."""
        if not self._searches:
            return
        finished = []
        for search in self._searches:
            unfinished = [request for request in search.requests if not request.finish_reason]
            failures = [beam.failure for beam in search.beams if beam.failure]
            if failures:
                search.fail(failures[0])
            elif not self._engine.has_slot(search.beams[-1]):
                break  # nor, then, have the beams of any later search
            elif search.is_ready:
                search.advance(self._engine.fork)
            finished += [request for request in unfinished if request.finish_reason]
        if finished:
            self.release_finished()
        for request in finished:
            notify(request)

    def release_finished(self) -> None:
        """Free the slots of each search whose results nobody waits for any more."""
        finished = [search for search in self._searches if search.is_finished]
        for search in finished:
            del self._searches[search]
        self._engine.cancel([beam for search in finished for beam in search.beams])
