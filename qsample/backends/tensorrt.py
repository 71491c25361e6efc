"""A bundle's plan on TensorRT 10, 11 or TensorRT-RTX."""

from collections import Counter, OrderedDict
from typing import Any

from qsample.backends import Setup
from qsample.backends.cuda import Device
from qsample.backends.device import DeviceBackend, Launch
from qsample.backends.plan import (
    DECODE,
    PREFILL,
    check_plan,
    import_tensorrt,
    is_rtx,
    make_logger,
    read_plan,
    recompile,
)
from qsample.bundle import Bundle
from qsample.errors import QsampleError
from qsample.signature import SEQUENCE

CAPTURE_AT = 3  # a decode launch is captured when it runs for this time, so that a passing one costs no capture
MAX_GRAPHS = 32


class _Context:
    """An execution context, fixed to one profile."""

    def __init__(self, backend: "TensorRTBackend", profile: int) -> None:
        trt, self.logger, self.stream = backend.trt, backend.logger, backend.device.stream
        allocation = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if is_rtx(trt) and backend.capturable and profile == backend.decode_profile:
            # RTX replaces its kernels as it specializes them for a shape, so only it knows when to capture.
            self.config = backend.engine.create_runtime_config()  # must live as long as the context
            self.config.set_execution_context_allocation_strategy(allocation)
            self.config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            self.context = backend.engine.create_execution_context(self.config)
        else:
            self.context = backend.engine.create_execution_context(allocation)
        self._check(self.context is not None, "create an execution context")
        self._check(self.context.set_optimization_profile_async(profile, self.stream), f"select profile {profile}")
        self.context.set_device_memory(*backend.workspace)
        self._key: object = None

    def run(self, launch: Launch) -> None:
        if launch.key != self._key:
            self._key = None
            for name, tensor in launch.inputs.items():
                self._check(self.context.set_input_shape(name, tensor.shape), f"take {name} of shape {tensor.shape}")
            for name, tensor in {**launch.inputs, **launch.outputs}.items():
                self._check(self.context.set_tensor_address(name, tensor.address), f"bind {name}")
            self._key = launch.key
        self._check(self.enqueue(), "run the plan")

    def enqueue(self) -> bool:
        return self.context.execute_async_v3(self.stream)

    def _check(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise QsampleError(f"TensorRT cannot {action}: {self.logger.errors()}")
        self.logger.messages.clear()


class TensorRTBackend(DeviceBackend):
    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        signature, self.trt = bundle.manifest.signature, import_tensorrt()
        device, self.logger = Device(), make_logger(self.trt)
        record = check_plan(self.trt, bundle, setup.slots)
        with device.current():
            self.runtime = self.trt.Runtime(self.logger)
            self.engine = self.runtime.deserialize_cuda_engine(read_plan(bundle, record))
            if self.engine is None:
                raise recompile(bundle, f"does not load ({self.logger.errors()})")
            size = self.engine.device_memory_size_v2
            self.workspace = device.allocate(size), size  # runs never overlap, so every context uses this one
            self.decode_profile = min(DECODE, self.engine.num_optimization_profiles - 1)
            self.capturable = not bundle.manifest.options.control_flow  # If and Loop wait for the host to decide
            self.device = device
            self._contexts = {profile: _Context(self, profile) for profile in sorted({PREFILL, self.decode_profile})}
        self._one_width = not any(SEQUENCE in port.shape for port in signature.inputs)
        self._graphs: OrderedDict[object, tuple[Any, _Context]] = OrderedDict()
        self._uses: Counter[object] = Counter()
        # The plan knows which outputs it writes in place: the caches, unless older operators update them.
        aliased = {p.name for p in signature.state if self.engine.get_aliased_input_tensor(p.output) == p.name}
        super().__init__(device, signature, signature.outputs, setup.slots, aliased)

    def execute(self, launch: Launch) -> None:
        if not self._one_width and launch.inputs["input_ids"].shape[1] > 1:
            self._contexts[PREFILL].run(launch)
        elif launch.key in self._graphs:
            self._graphs.move_to_end(launch.key)
            self.device.replay(self._graphs[launch.key][0])
        elif self._due_for_capture(launch):
            self._run_and_capture(launch)
        else:
            self._contexts[self.decode_profile].run(launch)

    def _due_for_capture(self, launch: Launch) -> bool:
        if not self.capturable or is_rtx(self.trt):
            return False
        if len(self._uses) > 32 * MAX_GRAPHS:
            self._uses.clear()
        self._uses[launch.key] += 1
        return self._uses[launch.key] >= CAPTURE_AT

    def _run_and_capture(self, launch: Launch) -> None:
        """A graph is valid only while its context keeps its shapes and addresses, so each gets a context to itself."""
        del self._uses[launch.key]
        try:
            context = _Context(self, self.decode_profile)
        except QsampleError:  # no memory for another
            self.capturable = False
            self._contexts[self.decode_profile].run(launch)
            return
        context.run(launch)  # this step's run. It also does the set-up for new shapes, which cannot be captured.
        self.device.synchronize()
        if (graph := self.device.capture(context.enqueue)) is None:
            self.capturable = False
            return
        self._graphs[launch.key] = graph, context
        if len(self._graphs) > MAX_GRAPHS:
            self.device.discard(self._graphs.popitem(last=False)[1][0])
