"""The sampler alone on the CPU kernels, for `LogitsSampler`."""

from collections import defaultdict

import numpy as np

from qsample import kernels
from qsample.backends import Arrays, Setup, Step, forks
from qsample.backends.host import free_memory, untouched
from qsample.backends.native.program import SPIN_MICROSECONDS, thread_count
from qsample.backends.native.sampler import OwnProcessors, open_sampler
from qsample.backends.runner import empty_arrays
from qsample.backends.state import ArrayBackend
from qsample.bundle import Bundle
from qsample.bundle.layout import Layout
from qsample.bundle.program import Settings
from qsample.kernels import SAMPLER_INPUTS, noise_tables
from qsample.kernels.host import Array, Host, Run, Use
from qsample.processing import PROCESSED, TOKEN_STATE, WITHOUT_A_CONTEXT


class NativeSamplerBackend(ArrayBackend):
    survives_fork = True

    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        kernels.instruction_set()
        manifest = bundle.manifest
        self.processing = manifest.processing.with_every_built_in(WITHOUT_A_CONTEXT)
        signature = self.processing.added_to(manifest.signature, manifest.vocab_size)
        self.layout, self.outputs = Layout(signature.state), signature.outputs
        self.layout.check_fits(setup.slots, free_memory(), "host")
        self.state = {port.name: untouched(port, setup.slots) for port in signature.state}
        self._own = OwnProcessors(bundle, self.state[TOKEN_STATE]) if self.processing.own else None

        self._host = Host(thread_count(setup.threads), SPIN_MICROSECONDS)
        forks.finalize(self, self._host.close)
        tables = noise_tables.by_name()
        self._arrays: dict[str, Array] = defaultdict(lambda: Array(Use.INPUT))
        self._arrays |= {name: Array(Use.CONSTANT, table) for name, table in tables.items()}
        self._arrays["num_accepted"] = Array(Use.OUTPUT, np.zeros((setup.slots, 1), np.int32))
        made = {name: self._arrays[name] for name in ("num_accepted", *(port.name for port in self.outputs))}
        settings: Settings = {"num_valid": manifest.num_valid, "max_top_k": manifest.options.max_top_k}
        usual = [*tables, *SAMPLER_INPUTS[:-1]]
        self._sampler = open_sampler(self._host, settings, usual, self._arrays.__getitem__, made, bool(self._own))
        self._bound: Arrays | None = None  # the arrays that the operator now reads and writes

    def bind(self, rows: range, inputs: Arrays) -> Step:
        outputs = empty_arrays(self.outputs, inputs)
        arrays = {**inputs, **{port.name: self.rows(port, rows) for port in self.layout.ports}, **outputs}

        def step(moving: Arrays) -> Arrays:
            if self._bound is not arrays:
                for name, array in arrays.items():
                    self._arrays[name].point_at(array)
                self._bound = arrays
            self._arrays["logits"].point_at(moving["logits"])
            if self._own:
                self._arrays[PROCESSED].point_at(self._processed(self._own, rows, inputs, moving["logits"]))
            self._host.run(self._sampler, None)
            return outputs

        return step

    @staticmethod
    def _processed(own: OwnProcessors, rows: range, inputs: Arrays, logits: np.ndarray) -> np.ndarray:
        ids, starts, counts = (inputs[name] for name in ("input_ids", "start_position", "num_tokens"))
        runs = [
            Run(slot, starts[row, 0], counts[row, 0], 0, 1, row * ids.shape[1], row) for row, slot in enumerate(rows)
        ]
        return own.run(logits[:, 0], runs, ids.reshape(-1), inputs, rows.start)[:, None]
