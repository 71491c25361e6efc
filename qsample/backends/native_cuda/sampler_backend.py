"""The sampler alone on the GPU, for `LogitsSampler`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qsample.backends import Arrays, Setup, Step
from qsample.backends.native_cuda import step as steps
from qsample.backends.native_cuda.gpu import Gpu
from qsample.backends.native_cuda.launches import power_of_two
from qsample.backends.native_cuda.sampler import PARAMETERS, Sampler
from qsample.backends.native_cuda.workspace import Workspace
from qsample.backends.state import Backend
from qsample.bundle import Bundle
from qsample.bundle.layout import Layout
from qsample.kernels.host import Run
from qsample.processing import WITHOUT_A_CONTEXT


class CudaSamplerBackend(Backend):
    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        manifest, options, slots = bundle.manifest, bundle.manifest.options, setup.slots
        self.processing = manifest.processing.with_every_built_in(WITHOUT_A_CONTEXT)
        signature = self.processing.added_to(manifest.signature, manifest.vocab_size)
        self.layout, self.outputs = Layout(signature.state), signature.outputs
        self._gpu = gpu = Gpu()
        self._slots, vocab = slots, manifest.vocab_size
        with gpu.current():
            self.layout.check_fits(slots, gpu.free_memory(), "GPU")
            settings = {"num_valid": manifest.num_valid, "max_top_k": options.max_top_k}
            self._sampler = Sampler(gpu, slots, 1, vocab, settings, WITHOUT_A_CONTEXT)
            self._logits = gpu.buffer(4 * vocab, slots)
            self._probs = gpu.buffer(4 * vocab, slots) if options.return_probs else None
            workspace, self._graphs = Workspace(gpu.allocate), {}  # by the power of two that a step's runs come to
            for power in reversed(range(power_of_two(slots).bit_length())):
                runs = min(1 << power, slots)
                launches = self._sampler.launches(runs, replace(self._logits, rows=runs), probs=self._probs)
                workspace.place(launches, [])
                self._graphs[1 << power] = self._latest = gpu.graph_of(launches)

    def bind(self, rows: range, inputs: Arrays) -> Step:
        """Each row is a run with one pick, even if it is idle."""
        (count, width), vocab = inputs["input_ids"].shape, self._sampler.vocab
        runs = np.array([Run(slot, 0, 0, 0, 1, row * width, row) for row, slot in enumerate(rows)], np.int32)
        starts, lengths = (runs[:, Run._fields.index(name), None] for name in ("start", "length"))
        lists = steps.Step(runs, inputs["input_ids"].reshape(-1), count, inputs["mask_index"])
        by_slot = {name: np.zeros((self._slots, inputs[name].shape[1]), inputs[name].dtype) for name in PARAMETERS}
        breakers: Any = dict(zip(rows, inputs["dry_breakers"], strict=True))
        by_slot |= {"token_masks": inputs["token_masks"], "dry_breakers": breakers}

        def step(moving: Arrays) -> Arrays:
            starts[:], lengths[:] = inputs["start_position"], inputs["num_tokens"]
            for name in PARAMETERS:
                by_slot[name][rows.start : rows.stop] = inputs[name]
            self._latest = self._graphs[power_of_two(count)]
            with self._gpu.current():
                self._gpu.send(self._logits.address, moving["logits"].reshape(count, vocab), np.float32)
                outputs = self._sampler.start(self._latest, lists, by_slot)()
                if self._probs:
                    outputs["probs"] = self._gpu.read(self._probs.address, (count, 1, vocab), np.float32)
            return {port.name: outputs[port.name] for port in self.outputs}

        return step

    def repeat(self, times: int) -> None:
        """Run the latest step's kernels again, and wait. The benchmark times this, since no logits move in it."""
        with self._gpu.current():
            for _ in range(times):
                self._gpu.replay(self._latest)
            self._gpu.synchronize()

    def copy(self, source: int, target: int, length: int) -> None:
        with self._gpu.current():
            self._sampler.copy(source, target)

    def set_history(self, slot: int, history: Sequence[np.ndarray]) -> None:
        with self._gpu.current():
            self._sampler.set_history(slot, history)

    def clear(self, slot: int) -> None:
        """There is no cache, and a request's first step resets its history."""
