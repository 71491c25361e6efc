"""How many tokens to draft: as many as give the most tokens a second, by the measured acceptance and step times."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from qsample.runtime.request import Request

PRIOR_WEIGHT = 3  # drafts that a prior counts for
REQUEST_DECAY, SHARED_DECAY = 0.9, 0.99  # what a tally keeps at each step that could have drafted
SMOOTHING = 0.2  # of step times
PRICE_DECAY = 0.997  # of a draft's price at each plain step, so that drafting is tried again in the end
FIRST_PRICE = 0.3  # of one draft position, in plain steps, before it is measured
PLAIN_EVERY = 64  # steps: prices are relative to a plain step, so its time must stay fresh
MARGIN = 1.05  # of expected gain before drafting is worth the risk
FIRST_READING = 0.05  # plain steps that a drafter takes to read a token that it has missed, before that is measured
HORIZON = 128  # most tokens that a request is expected to go on for
# Drafting stops while it has lost more time than this, on balance: some plain steps, and a share of all the rest.
FIRST_CREDIT, RISK = 16, 0.03


@dataclass
class Tally:
    kept: float = 0
    tried: float = 0

    def rate(self, prior: float) -> float:
        return (self.kept + PRIOR_WEIGHT * prior) / (self.tried + PRIOR_WEIGHT)

    def add(self, kept: int, tried: int, decay: float) -> None:
        self.kept = self.kept * decay + kept
        self.tried = self.tried * decay + tried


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
        self._reading = 0.0  # seconds a token
        self._credit = 0.0  # seconds

    def chance(self, request: Request, confidence: float) -> float:
        """That a draft is kept, given that those before it were."""
        if not confidence:
            return 0
        shared_rate = self._shared[confidence].rate(prior=confidence)
        return self._tally(request, confidence).rate(prior=shared_rate)

    def choose(self, chances: Sequence[float], limits: Sequence[int], backlog: int = 0, room: int = HORIZON) -> int:
        """The most drafts for any row. Rows are padded to the widest, so every row pays for that many.

        The drafter must first read `backlog` tokens, which has to pay off within the requests' `room`.
        """
        costs, reading = self._costs.get(len(limits)), backlog * self._reading
        if costs is None or costs.since_plain >= PLAIN_EVERY or reading > self._credit:
            return 0
        best, best_rate = 0, MARGIN * len(limits)
        expected = float(len(limits))  # tokens from the step
        for count in range(1, max(limits) + 1):
            expected += sum(chance**count for chance, limit in zip(chances, limits, strict=True) if limit >= count)
            rate = expected / (1 + costs.price * count)
            if rate > best_rate:
                best, best_rate = count, rate
        saved = (1 - len(limits) / best_rate) * min(room, HORIZON) * costs.plain
        return best if saved > reading else 0

    def note_drafts(self, request: Request, confidence: float, drafted: int, kept: int) -> None:
        tried = min(drafted, kept + 1)  # nothing is learnt past the first miss
        self._tally(request, confidence).add(kept, tried, REQUEST_DECAY)
        self._shared[confidence].add(kept, tried, SHARED_DECAY)

    def note_time(self, rows: int, count: int, seconds: float, kept: int = 0, backlog: int = 0) -> None:
        """Of a step in which the rows kept `kept` drafts in all."""
        if not self._costs:
            self._credit, self._reading = FIRST_CREDIT * seconds, FIRST_READING * seconds
        costs = self._costs.setdefault(rows, Costs(seconds, self._last_price))
        without_drafts = costs.plain * (1 + kept / rows) if count else seconds
        self._credit += (1 + RISK) * without_drafts - seconds
        if count and backlog:
            self._reading = max(seconds - costs.plain * (1 + costs.price * count), 0) / backlog
        elif count:
            measured = max(seconds / costs.plain - 1, 0) / count
            price = min(measured, 2 * costs.price + 0.1)  # so that one stall does not stop the drafting
            costs.price += SMOOTHING * (price - costs.price)
            self._last_price = costs.price
            costs.since_plain += 1
        else:
            # Noise only ever adds time, so a faster step is believed at once.
            costs.plain = min(seconds, costs.plain + SMOOTHING * (seconds - costs.plain))
            costs.price *= PRICE_DECAY
            costs.since_plain = 0

    def _tally(self, request: Request, confidence: float) -> Tally:
        return self._own.setdefault(request, {}).setdefault(confidence, Tally())
