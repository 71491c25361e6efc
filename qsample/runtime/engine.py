"""The engine's loop: schedule, run, record. It deals in token ids, never in text."""

from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from qsample.backends import Arrays, Setup
from qsample.backends.state import LATEST, PagedBackend
from qsample.bundle import Bundle
from qsample.errors import QsampleError
from qsample.runtime.batch import FAILURES
from qsample.runtime.constraints import Mask
from qsample.runtime.drafters import Drafter
from qsample.runtime.drafters.mtp import MtpDrafter
from qsample.runtime.flat_scheduler import FlatScheduler
from qsample.runtime.image_encoding import ImageEncoding
from qsample.runtime.logprobs import record_logprobs, record_scores, targets_of
from qsample.runtime.padded_runs import ByToken
from qsample.runtime.paged_placement import PagedPlacement
from qsample.runtime.placement import Notify, Placement
from qsample.runtime.request import Request
from qsample.runtime.row_placement import RowPlacement
from qsample.runtime.row_scheduler import RowScheduler
from qsample.runtime.self_test import open_batch
from qsample.runtime.speculation import Speculation
from qsample.signature import NO_SPEECH, Status
from qsample.text.grammar_source import GrammarError


class _Flight(NamedTuple):
    """A run of the graph that has been started, and whose outputs have yet to be recorded."""

    rows: Sequence[int]
    requests: list[Request]
    counts: list[int]
    drafts: list[list[int]] | None  # None if the run was not a decode step with speculation
    targets: list[list[int]] | None
    outputs: Arrays


class Engine:
    """Runs requests in one batch. A single thread drives it, and only `load` may be called from another."""

    def __init__(
        self, backend: str, bundle: Bundle, setup: Setup, prefix_cache: bool = True, drafter: Drafter | None = None
    ) -> None:
        manifest = bundle.manifest
        self.batch = open_batch(backend, bundle, setup)
        self._mtp = drafter if isinstance(drafter, MtpDrafter) else None
        # A speech model's cache depends on its audio too, and an MTP head needs every token's hidden state.
        reuses_prefixes = prefix_cache and manifest.speech is None and self._mtp is None
        self.speculation = drafter and Speculation(drafter, manifest.options.speculative_tokens)
        # Pipeline stages cannot overlap runs with drafts, which depend on the run before, or runs of a static batch.
        self._depth = 1 if drafter or manifest.options.batch_size else self.batch.backend.stages
        self._runs_ahead = self.batch.backend.runs_ahead and drafter is None
        self._flights: deque[_Flight] = deque()
        self.images = ImageEncoding(backend, bundle, setup) if manifest.vision else None
        self._placement: Placement
        if isinstance(self.batch.backend, PagedBackend):
            drafts = manifest.options.speculative_tokens if drafter else 0
            self._placement = PagedPlacement(self.batch, FlatScheduler(setup.slots), reuses_prefixes, drafts)
        else:
            scheduler = RowScheduler(setup.slots, manifest.max_chunk, groups=self._depth)
            self._placement = RowPlacement(self.batch, scheduler, reuses_prefixes)
        self._scheduler = self._placement.scheduler
        self.longest = self._placement.longest  # the most tokens of one request that the cache has room for

    def add(self, request: Request) -> None:
        self._scheduler.waiting.add(request)

    def cancel(self, requests: Collection[Request]) -> None:
        """End those of `requests` that have not finished. Their slots are free at the next step."""
        for request in requests:
            is_unseen = request.in_flight and not (request.finish_reason or self._runs_ahead)
            if (request.in_prompt and request.fed) or is_unseen:
                self._placement.discard(self._scheduler.slot_of(request))
            request.finish_reason = request.finish_reason or "cancelled"
        if requests:  # or callers who come and go while every slot is busy would pile up
            self._scheduler.waiting.drop_finished()

    def load(self) -> tuple[int, int]:
        """How many slots are in use, and how many are waited for. It reads copies, so any thread may call it."""
        running = sum(not request.finish_reason for request in self._scheduler.live.copy().values())
        return running, self._scheduler.waiting.count_unfinished()

    @property
    def live(self) -> Collection[Request]:
        """The requests that have slots, with those that finished in the latest step."""
        return self._scheduler.live.values()

    def fork(self, source: Request, target: Request) -> None:
        """Make `target` go on from where `source` is. Both have slots, and `target`'s own sequence is lost."""
        target.tokens = list(source.tokens)
        target.fed, target.inherited = source.fed, source.inherited
        target.top_logprobs = list(source.top_logprobs)
        self.batch.move(self._scheduler.slot_of(source), self._scheduler.slot_of(target))

    def forget_caches(self) -> None:
        """Forget every run in flight and every cached prefix, after the back end itself has failed."""
        self._flights.clear()
        self._placement.forget()

    def retire(self) -> None:
        """Give back the memory of the requests that have finished, without waiting for another step."""
        if self._runs_ahead and self._flights:
            self._record(lambda _: None)
        self._placement.retire()

    def step(self, notify: Notify) -> None:
        """Run one step, calling `notify` for each new token or failure. It may set `finish_reason` to end a request."""
        if self._runs_ahead:
            self._step_ahead(notify)
        else:
            self._step_in_turn(notify)
        if self.images is not None:
            self.images.advance(self.live, notify)

    def _step_in_turn(self, notify: Notify) -> None:
        self._placement.refill(notify)
        has_recorded = False
        for rows, counts in self._scheduler.runs():
            self._flights.append(self._start(rows, counts, notify))
            if len(self._flights) == self._depth:
                self._record(notify)
                has_recorded = True
        if self._flights and not has_recorded:
            self._record(notify)

    def _step_ahead(self, notify: Notify) -> None:
        """While the same requests go on decoding, queue each run before the one ahead of it is read.

        Any change waits until no run is in flight. A request may stop at a token that has then been fed already.
        """
        if not self._flights:
            self._placement.refill(notify)
            self._flights.extend(self._start(rows, counts, notify) for rows, counts in self._scheduler.runs())
        if not self._flights:
            return
        rows, requests, *_ = self._flights[0]
        if self._placement.can_run_ahead(rows):
            outputs = self.batch.run(rows, [[LATEST]] * len(rows))
            self._flights.append(_Flight(rows, requests, [1] * len(rows), None, None, outputs))
            for request in requests:
                request.in_flight += 1
        self._record(notify)

    def _start(self, rows: Sequence[int], counts: list[int], notify: Notify) -> _Flight:
        requests = [self._scheduler.live[slot] for slot in rows]
        speculation = self.speculation if max(counts) == 1 else None
        drafts = speculation.draft(rows, requests, self.longest) if speculation else [[] for _ in rows]
        for slot, request, own in zip(rows, requests, drafts, strict=True):
            if breakers := request.long_breakers:
                self.batch.note_breakers(slot, request)
                del own[breakers.unbroken(request.tokens, own) :]
        masks = self._masks(requests, counts, drafts, notify)
        chunks = [
            request.tokens[request.fed : request.fed + count] + row_drafts
            for request, count, row_drafts in zip(requests, counts, drafts, strict=True)
        ]
        draft_counts = list(map(len, drafts)) if any(drafts) else None
        targets = targets_of(requests, counts)
        images = _image_inputs(requests, chunks) if self.images else None
        outputs = self.batch.run(rows, chunks, drafts=draft_counts, masks=masks, targets=targets, by_token=images)
        for request, count in zip(requests, counts, strict=True):
            request.in_flight += count
        return _Flight(rows, requests, counts, drafts if speculation else None, targets, outputs)

    def _record(self, notify: Notify) -> None:
        """Record the oldest run. Since it began, a request may have been cancelled, or have moved to another slot."""
        rows, requests, counts, drafts, targets, outputs = self._flights.popleft()
        accepted = outputs["num_accepted"][:, 0].tolist() if drafts and any(drafts) else [0] * len(rows)
        tokens, statuses, live = outputs["tokens"].tolist(), outputs["status"].tolist(), self._scheduler.live
        if self.speculation and drafts is not None:
            self.speculation.learn(requests, drafts, accepted)
        for row, request in enumerate(requests):
            request.in_flight -= counts[row]
            if counts[row] and request.finish_reason and self._runs_ahead:
                self._note_overrun(request, rows[row], counts[row], statuses[row][0])
            if not counts[row] or request.finish_reason:
                continue
            slot = rows[row] if live.get(rows[row]) is request else self._scheduler.slot_of(request)
            if targets and not record_scores(request, outputs, row, len(targets[row])):
                self._fail(request, slot, Status.INVALID_LOGITS)
                notify(request)
            settled = counts[row] + accepted[row]  # all of its input but the rejected drafts
            request.fed += settled
            if request.window is not None and not request.generated:
                request.no_speech_prob = float(outputs[NO_SPEECH][row, 0])
            if self._mtp:
                self._mtp.observe(request, outputs, row, settled)
            if request.fed < len(request.tokens):  # it is still reading its prompt, or its output after an eviction
                continue
            for position, (token, status) in enumerate(zip(tokens[row], statuses[row], strict=True)):
                if status == Status.IDLE or request.finish_reason:
                    break
                if token < 0:
                    self._fail(request, slot, status)
                elif request.params.logprobs is not None:
                    record_logprobs(request, outputs, row, position)
                if request.is_beam:
                    continue
                if token >= 0:
                    request.append(token)
                    request.truncated |= status == Status.TRUNCATED
                notify(request)
            self._placement.prefixes.note_tokens(slot)
        self._placement.catch_up()

    def _note_overrun(self, request: Request, slot: int, count: int, status: int) -> None:
        """A request's last token was fed before it was known to be the last. If that failed, its cache goes."""
        if status == Status.OK and request.fed + count <= len(request.tokens):
            request.fed += count
        else:
            self._placement.discard(slot)

    def _fail(self, request: Request, slot: int, status: int) -> None:
        request.fail(QsampleError(FAILURES[status], code=Status(status).name.lower()))
        self._placement.discard(slot)

    def _masks(
        self, requests: Sequence[Request], counts: list[int], drafts: list[list[int]], notify: Notify
    ) -> dict[int, list[Mask]]:
        """The token masks of each row. Trims `drafts` at a forbidden token, and idles a row whose grammar fails."""
        masks = {}
        for row, request in enumerate(requests):
            if request.constraints is not None and counts[row] == request.pending > 0:
                try:
                    masks[row] = request.constraints.masks(request.tokens, drafts[row])
                    del drafts[row][len(masks[row]) - 1 :]
                except GrammarError as error:
                    request.fail(error)
                    counts[row], drafts[row] = 0, []
                    notify(request)
        return masks


def _image_inputs(requests: Sequence[Request], chunks: Sequence[list[int]]) -> ByToken:
    each = (request.images.inputs(request.fed, len(chunk)) for request, chunk in zip(requests, chunks, strict=True))
    return {row: inputs for row, inputs in enumerate(each) if inputs}
