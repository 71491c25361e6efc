"""ONNX Runtime's CUDA and TensorRT providers, running `model.onnx` on state that stays in GPU memory."""

import importlib
from contextlib import suppress

import onnxruntime as ort

from qsample.backends import Setup, installs
from qsample.backends.cuda import Device
from qsample.backends.device import DeviceBackend, Launch
from qsample.backends.host import output_ports
from qsample.backends.onnxruntime import open_session
from qsample.backends.plan import PREFILL, profiles
from qsample.bundle import Bundle, Manifest
from qsample.errors import QsampleError, first_line

CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
_NEEDS = {CUDA: "CUDA and cuDNN", TENSORRT: "CUDA, cuDNN and TensorRT"}
_ONNX_TYPES = {"float32": 1, "int32": 6, "int64": 7, "bool": 9, "float16": 10, "bfloat16": 16}


class CudaProviderBackend(DeviceBackend):
    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        manifest = bundle.manifest
        providers = self.providers(manifest, setup.slots)
        _check_installed([name for name, _ in providers])
        device = Device()
        ort.preload_dlls()  # finds the CUDA and cuDNN that pip installed
        with device.current():
            self.session = open_session(bundle.graph(), setup, providers)
        # A provider whose libraries do not load is dropped with only a line in the log.
        if dropped := [name for name, _ in providers if name not in self.session.get_providers()]:
            raise QsampleError(
                f"ONNX Runtime {ort.__version__} could not start {dropped[0]}. It needs {_NEEDS[dropped[0]]} on the "
                "library path, in the versions that it was built for."
            )
        self._binding = self.session.io_binding()
        aliased = {port.name for port in manifest.signature.state if port.alias == "required"}
        super().__init__(device, manifest.signature, output_ports(manifest, setup), setup.slots, aliased)

    def providers(self, manifest: Manifest, slots: int) -> list[tuple[str, dict[str, str]]]:
        return [(CUDA, {"device_id": "0", "use_tf32": "0"})]  # TF32 would round float32 products to 10 bits

    def execute(self, launch: Launch) -> None:
        self.device.synchronize()  # the provider works on a stream of its own
        try:
            # Bound anew each time: if a node on the CPU reads an input, binding is when ONNX Runtime copies it.
            for bind, tensors in (
                (self._binding.bind_input, launch.inputs),
                (self._binding.bind_output, launch.outputs),
            ):
                for name, tensor in tensors.items():
                    bind(name, "cuda", 0, _ONNX_TYPES[tensor.dtype], tensor.shape, tensor.address)
            self.session.run_with_iobinding(self._binding)
            self._binding.synchronize_outputs()
        except Exception as error:
            raise QsampleError(f"ONNX Runtime failed on the GPU: {first_line(error)}") from error


class TensorRTProviderBackend(CudaProviderBackend):
    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        with suppress(ImportError, OSError):  # pip's TensorRT is not on the library path, but importing it loads it
            importlib.import_module("tensorrt")
        super().__init__(bundle, setup)

    def providers(self, manifest: Manifest, slots: int) -> list[tuple[str, dict[str, str]]]:
        options = {"device_id": "0"}
        # Without a profile that covers every run, the provider builds its engine again for each larger shape.
        ranges = profiles(manifest, slots)[PREFILL]
        if ranges:
            for index, bound in enumerate(("min", "opt", "max")):
                shapes = (f"{name}:{'x'.join(map(str, each[index]))}" for name, each in ranges.items())
                options[f"trt_profile_{bound}_shapes"] = ",".join(shapes)
        return [(TENSORRT, options), *super().providers(manifest, slots)]


def _check_installed(providers: list[str]) -> None:
    if problem := installs.overlap():
        raise QsampleError(problem)
    available = ort.get_available_providers()
    if missing := [name for name in providers if name not in available]:
        raise QsampleError(f"this ONNX Runtime has no {missing[0]}, only {', '.join(available)}. Run {installs.SWAP}.")
