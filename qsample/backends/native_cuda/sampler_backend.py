"""The sampler alone on the GPU, for `LogitsSampler`."""

from collections.abc import Sequence

import numpy as np

from qsample.backends import Arrays, Setup, Step
from qsample.backends.native_cuda import step as steps
from qsample.backends.native_cuda.gpu import Gpu
from qsample.backends.native_cuda.launches import Buffer, power_of_two
from qsample.backends.native_cuda.sampler import PARAMETERS, Sampler
from qsample.backends.native_cuda.workspace import Workspace
from qsample.backends.state import Backend
from qsample.bundle import Bundle
from qsample.bundle.layout import Layout


class CudaSamplerBackend(Backend):
    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        manifest, options, slots = bundle.manifest, bundle.manifest.options, setup.slots
        self.layout, self.outputs = Layout(manifest.signature.state), manifest.signature.outputs
        self._gpu = gpu = Gpu()
        vocab, positions = manifest.vocab_size, options.decode_length
        with gpu.current():
            self.layout.check_fits(slots, gpu.free_memory(), "GPU")
            settings = {"num_valid": manifest.num_valid, "max_top_k": options.max_top_k}
            self._sampler = Sampler(gpu, slots, positions, vocab, settings)
            self._logits = gpu.buffer(4 * vocab, slots * positions)
            self._probs = gpu.buffer(4 * vocab, slots * positions) if options.return_probs else None
            workspace, self._graphs = Workspace(gpu.allocate), {}
            for power in reversed(range(power_of_two(slots).bit_length())):
                runs = min(1 << power, slots)
                logits = Buffer(4 * vocab, runs * positions, self._logits.address)
                launches = self._sampler.launches(runs, logits, probs=self._probs)
                workspace.place(launches, [])
                self._graphs[1 << power] = self._latest = gpu.graph_of(launches)
        self._slots = slots

    def bind(self, rows: range, inputs: Arrays) -> Step:
        """Each row is a run, with a pick for each of its positions."""
        (count, width), positions, vocab = inputs["input_ids"].shape, inputs["mask_index"].shape[1], self._sampler.vocab
        runs = np.zeros((count, 7), np.int32)
        runs[:, 0], runs[:, 5], runs[:, 6] = rows, np.arange(count) * width, np.arange(count) * positions
        mask_index = np.full((count, self._sampler.positions), -1, np.int32)
        by_slot = {name: np.zeros((self._slots, inputs[name].shape[1]), inputs[name].dtype) for name in PARAMETERS}
        by_slot["token_masks"] = inputs["token_masks"]

        def step(moving: Arrays) -> Arrays:
            drafts = inputs["num_drafts"][:, 0] if "num_drafts" in inputs else 0
            runs[:, 1], runs[:, 2] = inputs["start_position"][:, 0], inputs["num_tokens"][:, 0]
            runs[:, 3], runs[:, 4], mask_index[:, :positions] = drafts, drafts + 1, inputs["mask_index"]
            for name in PARAMETERS:
                by_slot[name][rows.start : rows.stop] = inputs[name]
            given = steps.Step(runs, inputs["input_ids"].reshape(-1), count * positions, mask_index)
            self._latest = self._graphs[power_of_two(count)]
            with self._gpu.current():
                self._gpu.send(self._logits.address, moving["logits"].reshape(count, positions, vocab), np.float32)
                outputs = self._sampler.start(self._latest, given, by_slot)()
                if self._probs:
                    outputs["probs"] = self._gpu.read(self._probs.address, (*mask_index.shape, vocab), np.float32)
            return {port.name: outputs[port.name][:, :positions] for port in self.outputs}

        return step

    def repeat(self, times: int) -> None:
        """Run the latest step's kernels again, and wait. The benchmark times this, since no logits move in it."""
        with self._gpu.current():
            for _ in range(times):
                self._gpu.replay(self._latest)
            self._gpu.synchronize()

    def copy(self, source: int, target: int, length: int) -> None:
        with self._gpu.current():
            self._gpu.copy_row(self._sampler.history, source, target)

    def set_history(self, slot: int, history: Sequence[np.ndarray]) -> None:
        with self._gpu.current():
            self._sampler.set_history(slot, history)

    def clear(self, slot: int) -> None:
        """There is no cache, and a request's first step resets its history."""
