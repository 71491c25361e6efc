"""Draw samples in any order, and keep them in the order of their ids until there are enough."""

import queue
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

from tqdm import tqdm

from qsample.dataset.plan import Plan
from qsample.dataset.pools import Pool
from qsample.dataset.shards import Row, Shards
from qsample.errors import QsampleError
from qsample.progress import progress_bar
from qsample.runtime.request import Completion

REFRESH, STALL = 0.5, 10.0  # seconds between updates of the bar, and without a sample before the pool is told
FIRST_ROWS = 100  # the share of failures is measured against at least this many rows
MARGIN = 0.95  # discounts the tokens expected of samples in flight, so that a last sample need not run alone


class Goal(NamedTuple):
    """The size at which a job stops: this many tokens or this many rows, whichever comes first."""

    tokens: float
    rows: float

    def is_met(self, shards: Shards) -> bool:
        return shards.tokens >= self.tokens or shards.rows >= self.rows


def fill(shards: Shards, goal: Goal, plan: Plan, pool: Pool, max_failed: float) -> None:
    total = int(goal.tokens) if goal.tokens < float("inf") else None
    with progress_bar(total=total, initial=shards.tokens, unit=" tokens", unit_scale=True, smoothing=0.02) as bar:
        for row in _rows(shards.rows, shards.tokens, goal, plan, pool, bar):
            shards.add(row)
            shards.seal()
            if goal.is_met(shards):
                break
            if row["error"] and shards.failures > max_failed * max(shards.rows, FIRST_ROWS):
                raise QsampleError(
                    f"{shards.failures} of {shards.rows} samples have failed, which is more than --max-failed "
                    f"({max_failed:g}) allows. The last: {row['error']}"
                )
        bar.update(min(shards.tokens, goal.tokens) - bar.n)


def _rows(first: int, tokens: int, goal: Goal, plan: Plan, pool: Pool, bar: tqdm) -> Iterator[Row]:
    """Yield rows in order, from the id `first` on. `tokens` counts the tokens of every finished sample."""
    arrivals: queue.SimpleQueue[tuple[int, Future[Completion]]] = queue.SimpleQueue()
    early: dict[int, Completion] = {}  # finished samples that wait for a lower id
    longest = max(start.params.max_tokens or 1 for start in plan.starts)
    due, started, finished, early_tokens = first, first, first, 0
    shown = last_arrival = time.monotonic()
    while True:
        while started < goal.rows and (flying := started - finished) < pool.capacity:
            # A sample that will probably lie past the total waits, and so does any while a low id holds up many.
            expected = tokens + MARGIN * flying * (tokens / finished if finished else longest)
            if flying and (expected >= goal.tokens or early_tokens > 2 * pool.capacity * longest):
                break
            pool.submit(*plan.sample(started)).add_done_callback(lambda done, i=started: arrivals.put((i, done)))  # type: ignore[misc]
            started += 1
        if (now := time.monotonic()) - shown > REFRESH:
            bar.update(max(0, min(tokens + pool.unfinished_tokens(), goal.tokens) - bar.n))
            shown = now
        try:
            index, future = arrivals.get(timeout=REFRESH)
        except queue.Empty:
            if now - last_arrival > STALL:
                pool.stalled()
                last_arrival = now
            continue
        early[index], last_arrival = future.result(), now
        count = len(early[index].token_ids)
        finished, tokens, early_tokens = finished + 1, tokens + count, early_tokens + count
        while due in early:
            early_tokens -= len(early[due].token_ids)
            yield _row(due, early.pop(due), plan)
            due += 1


def _row(index: int, done: Completion, plan: Plan) -> Row:
    start = plan.start(index)
    return {
        "id": index,
        "seed": done.seed,
        "temp": start.params.temperature,
        "top_p": start.params.top_p,
        "text": done.text,
        "tokens": len(done.token_ids),
        "token_ids": done.token_ids,
        "finish_reason": done.finish_reason,
        "error": done.error,
        "prompt_index": start.prompt_index,
    }
