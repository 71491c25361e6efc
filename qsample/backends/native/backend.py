"""qsample's own CPU kernels as operators of ONNX Runtime, for the bundles that have no program."""

import warnings

from qsample import kernels
from qsample.backends import Setup
from qsample.backends.onnxruntime.cpu import OnnxRuntimeBackend
from qsample.bundle import Bundle, Runtime
from qsample.errors import QsampleError
from qsample.options import NATIVE, ONNXRUNTIME

WITHOUT_A_PROGRAM = "So the model runs through ONNX Runtime, with a cache of its exported context for each slot."


class NativeBackend(OnnxRuntimeBackend):
    runtime = Runtime(NATIVE, kernels.VERSION, target=ONNXRUNTIME)

    @classmethod
    def can_run(cls, bundle: Bundle, slots: int) -> bool:
        """The kernels' plain C does not count, since it is slower than ONNX Runtime's own kernels."""
        if kernels.library() is None:
            if ONNXRUNTIME in bundle.manifest.graphs:
                warnings.warn(f"running on ONNX Runtime's slower kernels, as {kernels.NOT_BUILT}", stacklevel=2)
            return False
        return super().can_run(bundle, slots) and kernels.instruction_set() != kernels.PLAIN

    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        kernels.instruction_set()
        if NATIVE not in bundle.manifest.graphs and ONNXRUNTIME in bundle.manifest.graphs:
            raise QsampleError(
                f"{bundle.path} has no graph for the native kernels. Export it again, without --quantize fp8, "
                "or use --backend onnxruntime.",
                field="backend",
            )
        if bundle.manifest.unfused and not setup.low_memory:
            warnings.warn(f"{bundle.manifest.unfused}. {WITHOUT_A_PROGRAM}", stacklevel=2)
        self.operators = kernels.library()
        super().__init__(bundle, setup)

    def clear(self, slot: int) -> None:
        """These kernels read nothing past a row's live length, so its cache can stay as it is."""
        for port in self.layout.history:
            self.state[port.name][slot] = 0
