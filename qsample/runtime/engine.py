"""The loop: schedule, run, record. Token ids only."""

from collections.abc import Callable, Sequence

from qsample.backends import Arrays, Setup
from qsample.bundle import Bundle
from qsample.runtime.batch import FAILURES, Batch
from qsample.runtime.beams import Search
from qsample.runtime.constraints import Mask
from qsample.runtime.drafters import Drafter
from qsample.runtime.grammar import GrammarError
from qsample.runtime.placement import Placement
from qsample.runtime.request import Request
from qsample.runtime.scheduler import Scheduler
from qsample.runtime.speculation import Speculation
from qsample.signature import Status

Notify = Callable[[Request], None]


class Engine:
    def __init__(
        self, backend: str, bundle: Bundle, setup: Setup, prefix_cache: bool = True, drafter: Drafter | None = None
    ) -> None:
        manifest = bundle.manifest
        self.batch = Batch(backend, bundle, setup)
        self.scheduler = Scheduler(setup.slots, manifest.max_chunk)
        self.placement = Placement(self.batch, self.scheduler, prefix_cache and not (drafter and drafter.sees_prompts))
        self.speculation = drafter and Speculation(drafter, manifest.options.speculative_tokens)
        self._searches: dict[Search, None] = {}  # in order of arrival

    def add(self, request: Request) -> None:
        if request.search is None:
            self.scheduler.waiting.append(request)
        elif request.search not in self._searches:
            self._searches[request.search] = None
            self.scheduler.waiting.extend(request.search.beams)

    def step(self, notify: Notify) -> None:
        """`notify` hears of each token that a request gains, and of failures. To end one, set its `finish_reason`."""
        self._end_searches()
        self.placement.refill()
        for rows, counts in self.scheduler.runs():
            self._run(rows, counts, notify)
            self.placement.catch_up()
        self._advance_searches(notify)

    def _run(self, rows: range, counts: list[int], notify: Notify) -> None:
        requests = self.scheduler.live[rows.start : rows.stop]
        speculation = self.speculation if max(counts) == 1 else None
        drafts = speculation.draft(rows, requests) if speculation else [[] for _ in rows]
        masks = self._masks(requests, counts, drafts, notify)
        chunks = [r.tokens[r.fed : r.fed + n] + own for r, n, own in zip(requests, counts, drafts, strict=True)]
        outputs = self.batch.run(rows, chunks, drafts=list(map(len, drafts)) if any(drafts) else None, masks=masks)
        accepted = outputs["num_accepted"][:, 0].tolist() if any(drafts) else [0] * len(rows)
        if speculation:
            speculation.learn(requests, drafts, accepted)
        tokens, statuses = outputs["tokens"].tolist(), outputs["status"].tolist()
        for row, request in enumerate(requests):
            request.fed += counts[row] + accepted[row]
            if self.speculation and counts[row]:
                self.speculation.drafter.observe(request, outputs, row, counts[row] + accepted[row])
            for place, (token, status) in enumerate(zip(tokens[row], statuses[row], strict=True)):
                if status == Status.IDLE or request.finish_reason:
                    break
                if token < 0:
                    request.finish_reason, request.error = "error", FAILURES[status]
                    self.placement.discard(rows[row])
                elif request.params.logprobs is not None:
                    _record_logprobs(request, outputs, row, place)
                if request.search is None:
                    if token >= 0:
                        request.append(token)
                        request.truncated |= status == Status.TRUNCATED
                    notify(request)

    def _masks(
        self, requests: Sequence[Request], counts: list[int], drafts: list[list[int]], notify: Notify
    ) -> dict[int, list[Mask]]:
        """By row. Cuts each row's `drafts` where its constraints do, and makes a row idle if its grammar fails."""
        masks = {}
        for row, request in enumerate(requests):
            if request.constraints is not None and counts[row] == request.pending > 0:
                try:
                    masks[row] = request.constraints.masks(request.tokens, drafts[row])
                    del drafts[row][len(masks[row]) - 1 :]
                except GrammarError as error:
                    request.finish_reason, request.error, counts[row], drafts[row] = "error", str(error), 0, []
                    notify(request)
        return masks

    def _advance_searches(self, notify: Notify) -> None:
        slots = {request: slot for slot, request in enumerate(self.scheduler.live)} if self._searches else {}
        for search in self._searches:
            waiting = [request for request in search.wanted if not request.finish_reason]
            if error := next((beam.error for beam in search.beams if beam.error), None):
                search.fail(error)
            elif search.beams[-1] not in slots:  # nor, then, are the beams of any later search
                break
            elif search.ready:
                for source, target in search.advance():
                    self.batch.move(slots[source], slots[target])
            for request in waiting:
                if request.finish_reason:
                    notify(request)

    def _end_searches(self) -> None:
        for search in [each for each in self._searches if all(request.finish_reason for request in each.wanted)]:
            del self._searches[search]
            for beam in search.beams:
                beam.finish_reason = "stop"


def _record_logprobs(request: Request, outputs: Arrays, row: int, place: int) -> None:
    request.logprobs.append(float(outputs["token_logprobs"][row, place]))
    if count := request.params.logprobs:
        pairs = zip(outputs["top_ids"][row, place].tolist(), outputs["top_logprobs"][row, place].tolist(), strict=True)
        ranked = sorted((pair for pair in pairs if pair[1] > float("-inf")), key=lambda pair: (-pair[1], pair[0]))
        request.top_logprobs.append(dict(ranked[:count]))
