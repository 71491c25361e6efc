"""The CPU kernels' sampler with no runtime around it. It always has every built-in processor."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from qsample.backends import Arrays
from qsample.bundle import Bundle
from qsample.bundle.program import Settings
from qsample.kernels import SAMPLER_OUTPUTS
from qsample.kernels.host import Array, Host, Run, Use
from qsample.params import BUILT_IN_PORTS
from qsample.processing import PROCESSED, TOKEN_STATE


class OwnProcessors:
    """A bundle's own processors, which ONNX Runtime runs between the model and the sampler."""

    def __init__(self, bundle: Bundle, ring: np.ndarray) -> None:
        from qsample.backends.onnxruntime.processors import ProcessorGraph

        self._graph, self._settings, self._ring = ProcessorGraph(bundle), bundle.manifest.processing.settings, ring
        self._memory = np.empty((0, bundle.manifest.vocab_size), np.float32)

    def run(
        self, logits: np.ndarray, runs: Sequence[Run], ids: np.ndarray, inputs: Arrays, first: int = 0
    ) -> np.ndarray:
        """Process those rows of `logits` that will be sampled. `inputs` has a row for each slot from `first` on."""
        if len(self._memory) < len(logits):
            self._memory = np.empty_like(logits)
        for run in runs:
            row, end = run.slot - first, run.first_pick + run.picks
            if run.length and run.picks and run.start + run.length - run.drafts >= inputs["prompt_length"][row, 0]:
                picks, own = slice(end - run.drafts - 1, end), ids[run.first_row : run.first_row + run.length]
                settings = {name: inputs[name][row] for name in self._settings}
                self._graph.run_after(
                    logits[picks], self._ring[run.slot], run.start, own, settings, self._memory[picks]
                )
        return self._memory[: len(logits)]


def open_sampler(
    host: Host,
    settings: Settings,
    usual: Sequence[str],
    array_of: Callable[[str], Array],
    outputs: Mapping[str, Array],
    is_processed: bool,
) -> int:
    """`usual` names the inputs that every sampler has. State is updated in place, and the rest goes to `outputs`."""
    further = [*(name for ports in BUILT_IN_PORTS.values() for name in ports), TOKEN_STATE, *[PROCESSED] * is_processed]
    settings = {**settings, "probs": int("probs" in outputs)}
    settings |= {name: index for index, name in enumerate(further, len(usual))}
    made = [
        array_of(name.removesuffix("_out")) if name.endswith("_out") else outputs.get(name, Array(Use.OUTPUT))
        for name in SAMPLER_OUTPUTS
    ]
    return host.open("Sampler", settings, [array_of(name) for name in (*usual, *further)], made)
