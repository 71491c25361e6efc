"""Interleaved rounds. A machine's speed drifts, so only ratios within a round mean anything."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import median

from qsample.errors import QsampleError

OURS = "qsample"
SETTLE_SECONDS = 0.1  # a pause for the last contender's threads to stop spinning
HOPELESS = 3  # a peer this many times slower than the best peer in the first round sits out the rest

# The figures that a sample may hold. All but the rates are costs.
RATE, STEP_RATE, SECONDS, STEP = "tokens/s", "steps/s", "s", "ms a step"
FIRST_TOKEN, PEAK, HOST_BYTES, BANDWIDTH = "ms to first token", "peak MiB", "bytes to host a step", "% of bandwidth"
HOST_SHARE = "% of a step outside the graph"
ACCEPTED = "% of drafts accepted"
Sample = dict[str, float]
Timer = Callable[[int], Sample]  # takes the round's number, and measures once


@dataclass
class Cell:
    title: str
    unit: str  # the figure that contenders are compared by
    samples: dict[str, list[Sample]] = field(default_factory=dict)  # by contender, one for each round
    absent: dict[str, str] = field(default_factory=dict)  # why a contender has no samples
    notes: dict[str, str] = field(default_factory=dict)  # settings that a contender chose for this cell
    dropped: list[str] = field(default_factory=list)  # the peers that were too slow to go on after the first round
    against_itself: bool = False  # the other contender is qsample too, given other work

    def medians(self, name: str) -> Sample:
        samples = self.samples[name]
        return {figure: median(sample[figure] for sample in samples) for figure in samples[0]}

    def ratios(self, peer: str) -> list[float]:
        """For each round that `peer` ran in, how many times better than it qsample was."""
        pairs = zip(self.samples[OURS], self.samples[peer], strict=False)
        return [self._cost(theirs) / self._cost(ours) for ours, theirs in pairs]

    @property
    def best_peer(self) -> str | None:
        peers = [name for name in self.samples if name != OURS and OURS in self.samples]
        return min(peers, key=lambda peer: median(self.ratios(peer)), default=None)

    def interleave(self, timers: Mapping[str, Timer], rounds: int) -> "Cell":
        """Measure each contender once a round, starting from a different one each time."""
        self.samples = {name: [] for name in timers}
        for turn in range(rounds):
            names = [name for name in self.samples if name not in self.dropped]
            if OURS not in names:
                self.samples = {}
                break
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                time.sleep(SETTLE_SECONDS)
                try:
                    self.samples[name].append(timers[name](turn))
                except QsampleError as error:
                    self.absent[name] = str(error)
                    del self.samples[name]
            if turn == 0 and rounds > 1:
                costs = {name: self._cost(samples[0]) for name, samples in self.samples.items() if name != OURS}
                self.dropped = [name for name, cost in costs.items() if cost > HOPELESS * min(costs.values())]
        return self

    def _cost(self, sample: Sample) -> float:
        return 1 / sample[self.unit] if self.unit in (RATE, STEP_RATE) else sample[self.unit]
