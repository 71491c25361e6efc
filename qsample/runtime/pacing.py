"""How many tokens to draft: as many as give the most tokens a second, by the measured acceptance and step times."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from qsample.runtime.request import Request

PRIOR_WEIGHT = 3  # drafts that a prior counts for
OWN_MEMORY, SHARED_MEMORY = 0.9, 0.99  # what a tally keeps at each step that could have drafted
SMOOTHING = 0.2  # of step times
HOPE = 0.997  # a draft is taken to get this much cheaper at each plain step, so that it is tried again in the end
FIRST_PRICE = 0.3  # of one draft position, in plain steps, before it is measured
PLAIN_EVERY = 64  # steps: prices are relative to a plain step, so its time must stay fresh
MARGIN = 1.05  # of expected gain before drafting is worth the risk


@dataclass
class Tally:
    kept: float = 0
    tried: float = 0

    def rate(self, prior: float) -> float:
        return (self.kept + PRIOR_WEIGHT * prior) / (self.tried + PRIOR_WEIGHT)

    def add(self, kept: int, tried: int, memory: float) -> None:
        self.kept, self.tried = self.kept * memory + kept, self.tried * memory + tried


@dataclass
class Costs:
    """Of a step with some number of rows."""

    plain: float  # seconds
    price: float  # of each draft position, drafter included, in plain steps
    since_plain: int = 0


class Pacer:
    def __init__(self) -> None:
        self._shared: dict[float, Tally] = defaultdict(Tally)  # by the drafter's confidence
        self._own: WeakKeyDictionary[Request, dict[float, Tally]] = WeakKeyDictionary()
        self._costs: dict[int, Costs] = {}
        self._last_price = FIRST_PRICE

    def chance(self, request: Request, confidence: float) -> float:
        """That a draft is kept, given that those before it were."""
        return self._tally(request, confidence).rate(self._shared[confidence].rate(confidence)) if confidence else 0

    def choose(self, chances: Sequence[float], rooms: Sequence[int]) -> int:
        """The most drafts for any row. Rows are padded to the widest, so every row pays for that many."""
        costs = self._costs.get(len(rooms))
        if costs is None or costs.since_plain >= PLAIN_EVERY:
            return 0
        best, best_rate, expected = 0, MARGIN * len(rooms), float(len(rooms))
        for count in range(1, max(rooms) + 1):
            expected += sum(chance**count for chance, room in zip(chances, rooms, strict=True) if room >= count)
            if (rate := expected / (1 + costs.price * count)) > best_rate:
                best, best_rate = count, rate
        return best

    def note_drafts(self, request: Request, confidence: float, drafted: int, kept: int) -> None:
        tried = min(drafted, kept + 1)  # nothing is learnt past the first miss
        self._tally(request, confidence).add(kept, tried, OWN_MEMORY)
        self._shared[confidence].add(kept, tried, SHARED_MEMORY)

    def note_time(self, rows: int, count: int, seconds: float) -> None:
        costs = self._costs.setdefault(rows, Costs(seconds, self._last_price))
        if count:
            price = min(max(seconds / costs.plain - 1, 0) / count, 2 * costs.price + 0.1)  # one stall is no verdict
            self._last_price = costs.price = costs.price + SMOOTHING * (price - costs.price)
            costs.since_plain += 1
        else:
            # Noise only ever adds time, so a faster step is believed at once.
            costs.plain = min(seconds, costs.plain + SMOOTHING * (seconds - costs.plain))
            costs.price, costs.since_plain = costs.price * HOPE, 0

    def _tally(self, request: Request, confidence: float) -> Tally:
        return self._own.setdefault(request, {}).setdefault(confidence, Tally())
