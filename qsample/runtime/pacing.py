"""How many tokens to draft: as many as give the most tokens a second, by the measured acceptance and step times."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from qsample.runtime.request import Request

PRIOR_WEIGHT = 3  # a prior weighs as much as this many measured drafts
REQUEST_DECAY, SHARED_DECAY = 0.9, 0.99  # the share of its counts that a tally keeps at each decode step
SMOOTHING = 0.2  # the weight of the latest step in the running averages of time
PRICE_DECAY = 0.997  # applied to a draft's price at each plain step, so that drafting is tried again in the end
FIRST_PRICE = 0.3  # the cost of one draft position, in plain steps, until it is measured
PLAIN_EVERY = 64  # one step in this many has no drafts, since prices are relative to a plain step's time
MARGIN = 1.05  # the least expected speed-up for which drafting is worth the risk
FIRST_READING = 0.05  # the cost, in plain steps, of a token that the drafter has yet to read, until it is measured
HORIZON = 128  # the most tokens that a request is expected to go on for
# Drafting stops while its net loss of time exceeds FIRST_CREDIT plain steps plus the share RISK of all time since.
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
    """The measured costs of a step with a given number of rows."""

    plain: float  # seconds
    price: float  # the cost of each draft position, drafter included, in plain steps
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
        """The probability that a draft is accepted, given that those before it were."""
        if not confidence:
            return 0
        shared_rate = self._shared[confidence].rate(prior=confidence)
        return self._tally(request, confidence).rate(prior=shared_rate)

    def choose(self, chances: Sequence[float], limits: Sequence[int], backlog: int = 0, room: int = HORIZON) -> int:
        """Choose the most drafts that any row gets. Rows are padded to the widest, so every row pays for that many.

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
        """Record the time of a step with up to `count` drafts a row, of which `kept` were accepted in all."""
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
