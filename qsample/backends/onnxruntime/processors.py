"""The graph of a bundle's own processors, for the back ends that run it apart from the model and the sampler."""

from collections.abc import Mapping

import numpy as np

from qsample.backends import Setup
from qsample.backends.onnxruntime.cpu import open_session
from qsample.bundle import Bundle, Runnable
from qsample.bundle.manifest import PROCESSORS
from qsample.processing import RECENT
from qsample.signature import Signature


class ProcessorGraph:
    """It takes one row at a time, on one thread, so that no bit of a row depends on the batch."""

    def __init__(self, bundle: Bundle) -> None:
        self._processing = bundle.manifest.processing
        graph = Runnable(PROCESSORS, bundle.graph(PROCESSORS), Signature((), (), ()))
        self._session = open_session(graph, Setup(1, threads=1), ["CPUExecutionProvider"])

    def run(self, logits: np.ndarray, recent: np.ndarray, settings: Mapping[str, np.ndarray], out: np.ndarray) -> None:
        """Process one row. A failure gives NaN, which fails that row."""
        given = {"logits": logits, RECENT: recent, **settings}
        try:
            out[:] = self._session.run(None, {name: row[None] for name, row in given.items()})[0][0]
        except Exception:  # ONNX Runtime's errors have no class in common
            out[:] = np.nan

    def run_after(
        self,
        logits: np.ndarray,
        ring: np.ndarray,
        start: int,
        ids: np.ndarray,
        settings: Mapping[str, np.ndarray],
        out: np.ndarray,
    ) -> None:
        """Process a slot's rows of `logits`, which follow the last of its `ids`. Those begin at position `start`."""
        width = max(self._processing.window, 1)
        positions = np.arange(start - width, start)
        tokens = np.concatenate([np.where(positions < 0, -1, ring.take(positions, mode="wrap")), ids], dtype=np.int32)
        for row, end in enumerate(range(len(tokens) - len(logits) + 1, len(tokens) + 1)):
            self.run(logits[row], tokens[end - width : end], settings, out[row])
