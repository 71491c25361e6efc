"""The rule for when a GPU back end captures a launch, which it replays from then on."""

from collections import Counter

CAPTURE_AT = 3  # a launch is captured on its third run, so that one which does not recur costs no capture


class Uses:
    """Counts the uncaptured runs of each launch. The counts start again once they far outnumber `max_graphs`."""

    def __init__(self, max_graphs: int) -> None:
        self._most = 32 * max_graphs
        self._counts: Counter[object] = Counter()

    def count(self, key: object) -> bool:
        """Count one more run of a launch, and return whether it is time to capture it. Its count then starts again."""
        if len(self._counts) > self._most:
            self._counts.clear()
        self._counts[key] = (self._counts[key] + 1) % CAPTURE_AT
        return self._counts[key] == 0
