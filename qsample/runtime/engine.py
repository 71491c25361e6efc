"""The loop: schedule, run, record. Token ids only."""

from collections.abc import Callable

from qsample.backends import Arrays, Setup
from qsample.bundle import Bundle
from qsample.runtime.batch import Batch
from qsample.runtime.request import Request
from qsample.runtime.scheduler import Scheduler
from qsample.signature import Status

FAILURES = {
    Status.INVALID_LOGITS: "the logits hold NaN or +inf",
    Status.ALL_MASKED: "every token is forbidden",
}


class Engine:
    def __init__(self, backend: str, bundle: Bundle, setup: Setup) -> None:
        self.batch = Batch(backend, bundle, setup)
        self.scheduler = Scheduler(setup.slots, bundle.manifest.max_chunk)

    def add(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def step(self, notify: Callable[[Request], None]) -> None:
        """`notify` hears of each request that gains a token or fails. To end a request, set its `finish_reason`."""
        for slot, request, moved_from in self.scheduler.refill():
            if moved_from is None:
                self.batch.admit(slot, request)
            else:
                self.batch.move(moved_from, slot)
        for rows, counts in self.scheduler.runs():
            requests = self.scheduler.live[rows.start : rows.stop]
            outputs = self.batch.run(rows, [r.tokens[r.fed : r.fed + n] for r, n in zip(requests, counts, strict=True)])
            tokens, statuses = outputs["tokens"][:, 0].tolist(), outputs["status"][:, 0].tolist()
            for row, request in enumerate(requests):
                request.fed += counts[row]
                if tokens[row] >= 0:
                    request.append(tokens[row])
                    request.truncated |= statuses[row] == Status.TRUNCATED
                    if request.params.logprobs is not None:
                        record_logprobs(request, outputs, row)
                elif statuses[row] == Status.IDLE:
                    continue
                else:
                    request.finish_reason, request.error = "error", FAILURES[statuses[row]]
                    self.batch.backend.clear(rows[row])
                notify(request)


def record_logprobs(request: Request, outputs: Arrays, row: int) -> None:
    request.logprobs.append(float(outputs["token_logprobs"][row, 0]))
    if count := request.params.logprobs:
        pairs = zip(outputs["top_ids"][row, 0].tolist(), outputs["top_logprobs"][row, 0].tolist(), strict=True)
        ranked = sorted((pair for pair in pairs if pair[1] > float("-inf")), key=lambda pair: (-pair[1], pair[0]))
        request.top_logprobs.append(dict(ranked[:count]))
