"""When a GPU back end captures a launch, to replay it from then on."""

from collections import Counter

CAPTURE_AT = 3  # a launch is captured when it runs for this time, so that a passing one costs no capture


class Uses:
    """How often each launch has run uncaptured. All are forgotten once they far outnumber `max_graphs`."""

    def __init__(self, max_graphs: int) -> None:
        self._most = 32 * max_graphs
        self._counts: Counter[object] = Counter()

    def count(self, key: object) -> bool:
        """Count one more run of a launch, and return whether it is time to capture."""
        if len(self._counts) > self._most:
            self._counts.clear()
        self._counts[key] += 1
        return self._counts[key] >= CAPTURE_AT

    def forget(self, key: object) -> None:
        del self._counts[key]
