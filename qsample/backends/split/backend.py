"""The engine's side of a split model. It sends each run to every rank, and waits only when the outputs are read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from qsample.backends import ON_NVIDIA, Arrays, Group, Setup, Step, backend_class, forks
from qsample.backends.runner import SIZING
from qsample.backends.split import cluster
from qsample.backends.split.actors import Actors
from qsample.backends.split.places import Threads
from qsample.backends.split.rank import Facts, Work
from qsample.backends.state import Awaited, Backend
from qsample.backends.tensorrt.leak_check import refuse_leaks
from qsample.bundle import Bundle
from qsample.bundle.layout import Layout
from qsample.errors import ParameterError, QsampleError, first_line
from qsample.signature import TARGET_IDS


class SplitBackend(Backend):
    def __init__(self, name: str, bundle: Bundle, setup: Setup) -> None:
        options, ranks = bundle.manifest.options, bundle.ranks
        self.stages, self._shards = options.pipeline_parallel, options.tensor_parallel
        if self._shards > 1 and not backend_class(name).joins_shards:
            message = f"the {name} back end cannot join this bundle's shards: use native, onnxruntime or tensorrt"
            raise ParameterError(message, field="backend")
        self._reads = [{*SIZING, *(p.name for p in rank.manifest.signature.inputs)} for rank in ranks[:: self._shards]]
        self._reads[-1].add(TARGET_IDS)
        self._changes: list[tuple[Any, ...]] = []  # changes to the state, which go out with the next run
        self._failure: str | None = None
        self.places = (
            Threads(len(ranks))
            if setup.low_memory
            else Actors(len(ranks), self._shards, setup.ray or cluster.LOCAL, name in ON_NVIDIA)
        )
        forks.finalize(self, self.places.close)
        try:
            facts = self._open(name, ranks, setup)
            self.layout = Layout([port for each in facts[:: self._shards] for port in each.state])
            _, self.has_decode_graph, self.can_score, self.may_leak = facts[-1]
            refuse_leaks(self, bundle.manifest)
        except BaseException:
            self.places.close()
            raise

    def _open(self, name: str, ranks: list[Bundle], setup: Setup) -> list[Facts]:
        places, shards = self.places, self._shards
        firsts = range(0, len(ranks), shards) if shards > 1 else ()
        invitations = places.wait([places.call(rank, "invite", name, places.hosts[rank]) for rank in firsts])
        setup, opened = setup._replace(shares_cores=True), []
        for rank, bundle in enumerate(ranks):
            stage, shard = divmod(rank, shards)
            group = Group(shard, shards, invitations[stage], places.hosts[rank]) if shards > 1 else None
            own = setup._replace(group=group, logits=setup.logits and stage == self.stages - 1)
            own = own._replace(threads=setup.threads or places.threads[rank])
            opened.append(places.call(rank, "open", name, bundle, own))
        return places.wait(opened)

    def bind(self, rows: range, inputs: Arrays) -> Step:
        def step(moving: Arrays) -> Arrays:
            given = {**inputs, **moving}
            unread = () if (given["mask_index"] >= 0).any() else ("token_masks",)
            changes, self._changes = self._changes, []
            hidden: list[Any] = [None] * self._shards
            results = []
            with self._unless_failed():
                for stage, reads in enumerate(self._reads):
                    is_last = stage == self.stages - 1
                    work = Work(
                        [change for change in changes if is_last or change[0] != "set_history"],
                        rows,
                        {name: array.copy() for name, array in given.items() if name in reads and name not in unread},
                        {name: (given[name].shape, given[name].dtype.str) for name in unread if name in reads},
                    )
                    for shard in range(self._shards):
                        result, hidden[shard] = self.places.step(stage * self._shards + shard, work, hidden[shard])
                        results.append(result)
            return Awaited(lambda: self._outputs(results))

        return step

    def _outputs(self, results: list[Any]) -> Arrays:
        """Wait for a run's outputs. Every shard of the last stage samples, and their equal noise makes them agree."""
        with self._unless_failed():
            first, *others = self.places.wait(results)[-self._shards :]
            if any(not np.array_equal(first["tokens"], other["tokens"]) for other in others):
                raise QsampleError("the shards drew different tokens, so their machines do not compute alike")
        return first

    def check_idle(self, seconds: float) -> None:
        with self._unless_failed():
            has_answered = self.places.answer_within(seconds)
        if not has_answered:  # the rank may only be slow, so nothing is stopped
            raise QsampleError(f"a rank has not answered in {seconds} seconds")

    @contextmanager
    def _unless_failed(self) -> Iterator[None]:
        """Stop every rank after a failure, which leaves them out of step, and refuse all later work."""
        if self._failure is None:
            try:
                yield
                return
            except Exception as error:
                self._failure = first_line(error)
                self.places.close()
        raise QsampleError(f"{self._failure}. Every rank has been stopped: load the model again.", code="rank_failed")

    def copy(self, source: int, target: int, length: int) -> None:
        self._changes.append(("copy", source, target, length))

    def set_history(self, slot: int, history: Sequence[np.ndarray]) -> None:
        self._changes.append(("set_history", slot, history))

    def clear(self, slot: int) -> None:
        self._changes.append(("clear", slot))
