"""Run the `webgpu` target on ONNX Runtime's WebGPU provider, with state that stays on the device."""

import itertools
from collections import OrderedDict
from importlib.metadata import version
from typing import Any

from qsample.backends import Setup
from qsample.backends.device.backend import DeviceBackend, Launch
from qsample.backends.device.capture import CAPTURE_AT
from qsample.backends.onnxruntime.cpu import NO_CAPTURE, run_options
from qsample.backends.webgpu.device import WebGpuDevice, open_session
from qsample.bundle import Bundle, Runtime
from qsample.bundle.manifest import STEP
from qsample.signature import Role

MAX_BINDINGS = 32  # each captured binding keeps its intermediate tensors on the GPU


class _Binding:
    """A graph bound to the tensors of one launch."""

    def __init__(self, session: Any, device: WebGpuDevice, launch: Launch) -> None:
        self.session, self.binding, self.runs, self.graph_id = session, session.io_binding(), 0, NO_CAPTURE
        for name, tensor in launch.inputs.items():
            self.binding.bind_ortvalue_input(name, device.value(tensor))
        for name, tensor in launch.outputs.items():
            self.binding.bind_ortvalue_output(name, device.value(tensor))

    def run(self) -> None:
        self.session.run_with_iobinding(self.binding, run_options(self.graph_id))
        self.runs += 1

    def release(self) -> None:
        if self.graph_id != NO_CAPTURE:
            self.session.release_captured_graph(self.graph_id)


class WebGpuBackend(DeviceBackend[WebGpuDevice]):
    runtime = Runtime("webgpu", version("onnxruntime-ep-webgpu"), target="webgpu")

    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        graphs = bundle.best_graphs(self.runtime)
        signature = graphs[STEP].signature
        super().__init__(bundle.manifest, graphs, setup._replace(logits=setup.logits and bool(signature.handover)))
        self.device = WebGpuDevice()
        self._bindings: OrderedDict[object, _Binding] = OrderedDict()
        self._graph_ids = itertools.count(1)
        self.open_graphs()
        self.allocate(setup.slots, aliased={port.name for port in signature.state if port.role == Role.CACHE})

    def open(self, purpose: str, setup: Setup, extra_outputs: list[str]) -> Any:
        with self.device.current():
            return open_session(self.graphs[purpose].path, setup.threads, purpose == STEP, extra_outputs)

    def execute(self, launch: Launch) -> None:
        if launch.purpose != STEP:
            # These graphs are bound for each run: a `Loop` runs on the host, and its inputs are copied when bound.
            _Binding(self.sessions[launch.purpose], self.device, launch).run()
            return
        key = (*launch.inputs.values(), *launch.outputs.values())  # no slot numbers, so staged slots share a capture
        if key not in self._bindings:
            self._bindings[key] = _Binding(self.sessions[STEP], self.device, launch)
            if len(self._bindings) > MAX_BINDINGS:
                self._bindings.popitem(last=False)[1].release()
        self._bindings.move_to_end(key)
        binding = self._bindings[key]
        if binding.runs + 1 == CAPTURE_AT:
            binding.graph_id = next(self._graph_ids)
        binding.run()
