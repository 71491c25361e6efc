"""A bundle's program on the GPU. A step is one upload, the launch of a captured graph, and one download."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qsample.backends import Arrays, Setup, Step, programs
from qsample.backends.adapters import ADAPTER
from qsample.backends.cuda.driver import Driver
from qsample.backends.native_cuda import requirements
from qsample.backends.native_cuda import step as steps
from qsample.backends.native_cuda.adapters import upload_updates
from qsample.backends.native_cuda.gpu import Gpu
from qsample.backends.native_cuda.launches import Buffer, Launch
from qsample.backends.native_cuda.layers import FULL_GRID
from qsample.backends.native_cuda.lowering import lower
from qsample.backends.native_cuda.page_memory import PageMemory
from qsample.backends.native_cuda.sampler import OUTCOME, Sampler
from qsample.backends.native_cuda.schedule import PICKS, TOKENS, Model, Value
from qsample.backends.native_cuda.weights import Weights
from qsample.backends.native_cuda.workspace import Workspace
from qsample.backends.page_layout import PageLayout
from qsample.backends.state import FLAT_IDS, RUNS, SIZES, Awaited, PagedBackend
from qsample.bundle import Bundle
from qsample.bundle.layout import row_bytes, row_shape
from qsample.bundle.program import read_program
from qsample.errors import QsampleError
from qsample.kernels.host import Run
from qsample.options import NATIVE
from qsample.signature import TARGET_IDS, Role

_SCORES = {"target_logprobs": "token_logprobs", "scored_ids": "top_ids", "scored_logprobs": "top_logprobs"}


class _Prepared(NamedTuple):
    """The launches of one bucket, and the buffers that the host may write or read."""

    launches: list[Launch]
    given: dict[str, Value]
    made: dict[str, Value]
    scored: Buffer | None


class CudaProgramBackend(PagedBackend):
    can_score = True

    @classmethod
    def can_run(cls, bundle: Bundle, slots: int) -> bool:
        """With a GPU, it says why a bundle for the native kernels cannot use it."""
        if NATIVE not in bundle.manifest.graphs or not requirements.has_a_gpu():
            return False
        try:
            requirements.check_bundle(bundle)
            requirements.compiler_for(Driver())
        except QsampleError as reason:
            warnings.warn(f"{requirements.ON_THE_CPU}: {reason}", stacklevel=2)
            return False
        return True

    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        manifest, self._slots = bundle.manifest, setup.slots
        chosen = setup.cache.fitted(manifest, is_paged=True)
        program, constants = read_program(bundle)
        self.processing = processing = manifest.processing.with_every_built_in(int(chosen.max_context or 0))
        rows, self.layout = programs.layouts(manifest, processing)
        self.outputs, self.returns_logits = programs.sampled_ports(manifest), setup.logits
        self.runs_ahead = program.outputs == ["logits"] and not setup.logits
        self._sent_adapters = b""
        self._given = manifest.signature.token_widths
        self._gpu = gpu = Gpu()
        with gpu.current(), programs.fitting(bundle):
            rows.check_fits(setup.slots, gpu.free_memory(), "GPU")
            positions = manifest.options.decode_length
            self._sampler = Sampler(
                gpu, setup.slots, positions, manifest.vocab_size, program.sampler, processing.remembered
            )
            layout = PageLayout(program.operations, len(program.inputs), str(chosen.kv_cache))
            self._memory = PageMemory(gpu, layout.groups, setup.slots, int(chosen.max_context or 0))
            recurrent = [port for port in rows.ports if port.role == Role.RECURRENT]
            state = {port.name: (gpu.buffer(row_bytes(port), setup.slots), row_shape(port)) for port in recurrent}
            self._model = Model(
                *(program, constants, Weights(gpu.upload_all), self._sampler.step, self._sampler.latest, state),
                *(layout, self._memory.pages, self._memory.tables, gpu.buffer(4, FULL_GRID)),
                upload_updates(list(setup.adapters.values()), gpu.upload_all),
                gpu.buffer(4, setup.slots) if setup.adapters else None,
            )
            self._workspace = Workspace(lambda size: gpu.allocate(size, zeroed=False))
            usual = {bucket: self._prepare(bucket) for bucket in steps.usual_buckets(setup.slots, positions)}
            gpu.load(launch for each in usual.values() for launch in each.launches)
            self.pool = self._memory.open_pool(programs.cache_bytes(setup, gpu.free_memory()))
            programs.check_room(self.pool)
            self._graphs = {bucket: (each, gpu.graph_of(each.launches)) for bucket, each in usual.items()}

    def _prepare(self, bucket: steps.Bucket) -> _Prepared:
        given = {
            name: Value(self._gpu.buffer(4 * width, bucket.tokens), width, TOKENS)
            for name, width in self._given.items()
        }
        launches, made = lower(self._model, bucket, given)
        if made["logits"][1:3] != (self._sampler.vocab, PICKS):
            raise ValueError("logits must have a row for each pick, and a column for each id")
        scored = Buffer.scratch(OUTCOME.itemsize, bucket.picks) if bucket.scores else None
        launches += self._sampler.launches(bucket.runs, made["logits"].buffer, scored)
        self._workspace.place(launches, [each.buffer for each in made.values()])
        return _Prepared(launches, given, made, scored)

    def _graph(self, bucket: steps.Bucket) -> tuple[_Prepared, Any]:
        """Steps that score need much more memory, so theirs are captured when the first one comes."""
        if bucket not in self._graphs:
            prepared = self._prepare(bucket)
            self._graphs[bucket] = prepared, self._gpu.graph_of(prepared.launches)
        return self._graphs[bucket]

    def bind(self, rows: range, inputs: Arrays) -> Step:
        all_runs, gpu = inputs[RUNS].reshape(-1, len(Run._fields)), self._gpu

        def step(moving: Arrays) -> Arrays:
            runs, tokens, picks = inputs[SIZES].tolist()
            targets = moving.get(TARGET_IDS)
            bucket = steps.Bucket.of(tokens, self._slots, self._sampler.positions, runs == tokens, targets is not None)
            lists = steps.Step(all_runs[:runs], inputs[FLAT_IDS][:tokens], picks, inputs["mask_index"][:runs], targets)
            with gpu.current():
                prepared, graph = self._graph(bucket)
                self._memory.send_tables(self.pool)
                if self._model.adapters and (adapters := inputs[ADAPTER].tobytes()) != self._sent_adapters:
                    gpu.send(self._model.adapters.address, inputs[ADAPTER])
                    self._sent_adapters = adapters
                for name, value in prepared.given.items():
                    gpu.send(value.buffer.address, moving[name].reshape(tokens, value.width), np.float32)
                sampled = self._sampler.start(graph, lists, inputs)
                others = self._read_others(prepared, {TOKENS: tokens, PICKS: picks})
            return Awaited(lambda: sampled() | others)

        return step

    def _read_others(self, prepared: _Prepared, counts: dict[str, int]) -> dict[str, np.ndarray]:
        """The outputs that few steps have. The next step would overwrite them, so this waits."""
        found = {
            name: self._gpu.read(value.buffer.address, (counts[str(value.rows)], value.width), np.float32)
            for name, value in prepared.made.items()
            if name != "logits" or self.returns_logits
        }
        if prepared.scored:
            scored = self._gpu.read(prepared.scored.address, (counts[PICKS],), OUTCOME)
            found |= {name: scored[field] for name, field in _SCORES.items()}
        return found

    def copy(self, source: int, target: int, length: int) -> None:
        if source != target:
            self.pool.share(source, target, length)
            with self._gpu.current():
                self._sampler.copy(source, target)
                for buffer, _ in self._model.state.values():
                    self._gpu.copy_row(buffer, source, target)

    def set_history(self, slot: int, history: Sequence[np.ndarray]) -> None:
        with self._gpu.current():
            self._sampler.set_history(slot, history)

    def clear(self, slot: int) -> None:
        """The kernels read nothing past a slot's live length, and begin the rest of its state afresh."""
        self.pool.release(slot)
