"""The encoder of images. It runs on the CPU, in a session of its own, whichever back end runs the model."""

import numpy as np

from qsample import kernels
from qsample.backends import WITH_PROGRAMS, Setup, resolve
from qsample.backends.onnxruntime.cpu import open_session
from qsample.bundle import Bundle
from qsample.bundle.manifest import VISION, graph_name
from qsample.options import NATIVE, ONNXRUNTIME, PORTABLE
from qsample.signature import IMAGE_EMBEDDINGS, PIXELS


class TileEncoder:
    def __init__(self, backend: str, bundle: Bundle, setup: Setup) -> None:
        """It uses the native kernels if the model does, and otherwise the fastest stock graph in the bundle."""
        is_native = resolve(backend, bundle, setup.slots) in WITH_PROGRAMS
        names = [graph_name(target, VISION) for target in (*[NATIVE] * is_native, ONNXRUNTIME, PORTABLE)]
        name = next((name for name in names if name in bundle.manifest.graph_details), None)
        if name is None:
            raise bundle.damaged("it lacks the graph of its vision tower")
        setup, operators = setup._replace(shares_cores=True), kernels.library() if is_native else None
        self._session = open_session(bundle.runnable(name), setup, ["CPUExecutionProvider"], operators=operators)

    def __call__(self, tile: np.ndarray) -> np.ndarray:
        """The embeddings [tokens, H] of a tile [edge, edge, 3]."""
        return self._session.run([IMAGE_EMBEDDINGS], {PIXELS: tile[None]})[0][0]
