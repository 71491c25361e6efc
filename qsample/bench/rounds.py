"""Interleaved rounds. A machine's speed drifts, so only ratios within a round mean anything."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median

OURS = "qsample"
SETTLE_SECONDS = 0.1  # for the last contender's threads to stop spinning


@dataclass(frozen=True)
class Result:
    work: str
    unit: str  # "tokens/s", or else a cost such as "ms"
    samples: dict[str, list[float]]  # by contender, one for each round

    @property
    def medians(self) -> dict[str, float]:
        return {name: median(values) for name, values in self.samples.items()}

    def ratios(self, peer: str) -> list[float]:
        """For each round, how many times better than `peer` qsample was."""
        pairs = zip(self.samples[OURS], self.samples[peer], strict=True)
        return [ours / theirs if self.unit == "tokens/s" else theirs / ours for ours, theirs in pairs]

    @property
    def best_peer(self) -> str | None:
        peers = [name for name in self.samples if name != OURS]
        return min(peers, key=lambda peer: median(self.ratios(peer)), default=None)


def interleave(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Measure each contender once a round, starting from a different one each time."""
    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            time.sleep(SETTLE_SECONDS)
            samples[name].append(contenders[name]())
    return samples
