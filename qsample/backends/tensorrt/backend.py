"""The back end that runs a bundle's plans on TensorRT 10, TensorRT 11 or TensorRT-RTX."""

import warnings
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

from qsample.backends import Arrays, Setup, forks
from qsample.backends.cuda.driver import Device
from qsample.backends.device.backend import DeviceBackend, Launch
from qsample.backends.device.capture import Uses
from qsample.backends.tensorrt import nccl, plan
from qsample.backends.tensorrt.leak_check import refuse_leaks
from qsample.backends.tensorrt.plan_profiles import DECODE, PREFILL, PREFILL_ROWS, profile_sizes
from qsample.bundle import RANK, Bundle
from qsample.bundle.manifest import DENSE, SCORE, STEP
from qsample.errors import QsampleError
from qsample.options import PORTABLE
from qsample.signature import TARGET_IDS
from qsample.staging import staged_file

MAX_GRAPHS = 32  # the most captured decode steps that are kept


class _Context:
    """An execution context, fixed to one profile."""

    def __init__(self, backend: "TensorRTBackend", purpose: str, profile: int) -> None:
        trt, self.logger, self.stream = backend.trt, backend.logger, backend.device.stream
        engine, allocation = backend.engines[purpose], trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if plan.is_rtx(trt):
            self.config = engine.create_runtime_config()  # must live as long as the context
            self.config.set_execution_context_allocation_strategy(allocation)
            self.config.set_runtime_cache(backend.kernels)
            if backend.capturable and purpose == STEP and profile == backend.decode_profile:
                # RTX replaces its kernels as it specializes them for a shape, so only it knows when to capture.
                self.config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            self.context = engine.create_execution_context(self.config)
        else:
            self.context = engine.create_execution_context(allocation)
        self._check(self.context is not None, "create an execution context")
        self._check(self.context.set_optimization_profile_async(profile, self.stream), f"select profile {profile}")
        if backend.communicator is not None and purpose != DENSE:  # every shard comes here at the same time
            self._check(self.context.set_communicator(backend.communicator.capsule), "take the NCCL communicator")
        self.context.set_device_memory(*backend.workspaces[purpose])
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


class TensorRTBackend(DeviceBackend[Device]):
    joins_shards = True

    @classmethod
    def can_run(cls, bundle: Bundle, slots: int) -> bool:
        if not ((bundle.path / plan.PLAN).exists() and plan.has_gpu()):
            return False
        try:
            plan.check_plan(plan.import_tensorrt(), bundle, slots)
        except QsampleError as reason:
            warnings.warn(f"running without TensorRT: {reason}", stacklevel=2)
            return False
        return True

    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        self.trt, manifest = plan.import_tensorrt(), bundle.manifest
        graphs = plan.source_graphs(self.trt, bundle)
        super().__init__(manifest, graphs, setup._replace(logits=False))  # a plan's outputs are fixed when it is built
        self.device = device = Device()
        self.logger = plan.make_logger(self.trt)
        record = plan.check_plan(self.trt, bundle, setup.slots)
        self._bundle, self._record = bundle, record
        self._profiles = profile_sizes(manifest, record.max_slots, graphs[STEP].name)
        self.decode_profile = min(DECODE, len(self._profiles) - 1)
        # If and Loop wait for the host to decide. Shards would all have to capture, or give up, at the same step.
        self.capturable = (graphs[STEP].name != PORTABLE or not manifest.options.control_flow) and not setup.group
        self._graphs: OrderedDict[object, tuple[Any, _Context]] = OrderedDict()
        self._uses = Uses(MAX_GRAPHS)

        with device.current():
            self.communicator = None if setup.group is None else nccl.Communicator(setup.group)
            self.runtime = self.trt.Runtime(self.logger)
            self.engines: dict[str, Any] = {}
            self.workspaces: dict[str, tuple[int, int]] = {}
            self._load([purpose for purpose in graphs if purpose != SCORE])
            if plan.is_rtx(self.trt):
                self.kernels = self._open_runtime_cache(bundle.path / plan.RUNTIME_CACHE)
        self.open_graphs()

        # The plan knows which outputs it writes in place: the caches, unless older operators update them.
        engine, state = self.engines[STEP], graphs[STEP].signature.state
        aliased = {p.name for p in state if p.output and engine.get_aliased_input_tensor(p.output) == p.name}
        self.allocate(setup.slots, aliased)

        self.may_leak = plan.is_rtx(self.trt) and graphs[STEP].name != PORTABLE and manifest.kind != "sampler"
        if manifest.kind != RANK:  # a leak shows only when all of the ranks run together
            refuse_leaks(self, manifest)

    def open(self, purpose: str, setup: Setup, extra_outputs: list[str]) -> list[_Context]:
        """Load a plan if need be, and return an execution context for each of its profiles."""
        with self.device.current():
            if purpose not in self.engines:
                self._load([purpose])
            return [_Context(self, purpose, each) for each in range(len(self._profiles) if purpose == STEP else 1)]

    def _load(self, purposes: list[str]) -> None:
        """Load plans. Runs never overlap, so they share a workspace, and the slots must fit in what it leaves."""
        read = (plan.read_plan(self._bundle, self._record, purpose) for purpose in purposes)
        engines = dict(zip(purposes, map(self.runtime.deserialize_cuda_engine, read), strict=True))
        if any(engine is None for engine in engines.values()):
            raise plan.recompile(self._bundle, f"does not load ({self.logger.errors()})")
        size = max(engine.device_memory_size_v2 for engine in engines.values())
        if size > (free := self.device.free_memory()):
            raise QsampleError(
                f"the plan's workspace for {self._record.max_slots} slots needs {size / 2**30:.1f} GiB, and "
                f"{free / 2**30:.1f} GiB of GPU memory is free. Compile with a smaller --max-slots, or export with a "
                "smaller --max-context.",
                field="slots",
            )
        self.workspaces |= dict.fromkeys(purposes, (self.device.allocate(size), size))
        self.engines |= engines

    def _open_runtime_cache(self, path: Path) -> Any:
        """Open the cache of kernels that TensorRT-RTX compiles for this GPU, which is kept between starts."""
        config = self.engines[STEP].create_runtime_config()
        kernels = config.create_runtime_cache()
        with suppress(OSError):
            kernels.deserialize(path.read_bytes())  # it refuses those of another GPU, driver or release
        forks.finalize(self, _save_runtime_cache, self.device, kernels, path.resolve())
        return kernels

    def most_rows(self, rows: range, inputs: Arrays) -> int:
        if TARGET_IDS in inputs and not self._bundle.manifest.options.batch_size:
            return PREFILL_ROWS
        width = inputs["input_ids"].shape[1]
        return max(sizes.rows[-1] for sizes in self._profiles if sizes.takes(1, width))

    def execute(self, launch: Launch) -> None:
        profile = self._narrowest_profile(launch) if launch.purpose == STEP else PREFILL
        is_decoding = launch.purpose == STEP and profile == self.decode_profile
        if is_decoding and launch.key in self._graphs:
            self._graphs.move_to_end(launch.key)
            self.device.replay(self._graphs[launch.key][0])
        elif is_decoding and self.capturable and not plan.is_rtx(self.trt) and self._uses.count(launch.key):
            self._run_and_capture(launch)
        else:
            self.sessions[launch.purpose][profile].run(launch)

    def _narrowest_profile(self, launch: Launch) -> int:
        rows, width = launch.inputs["input_ids"].shape
        order = [*range(DECODE, len(self._profiles)), PREFILL]
        return next((index for index in order if self._profiles[index].takes(rows, width)), PREFILL)

    def _run_and_capture(self, launch: Launch) -> None:
        """Run a decode step and capture it, in a context of its own whose shapes and addresses never change."""
        try:
            context = _Context(self, STEP, self.decode_profile)
        except QsampleError:  # there is no memory for another context
            self.capturable = False
            self.sessions[STEP][self.decode_profile].run(launch)
            return
        context.run(launch)  # this also sets the context up for its shapes, which cannot be captured
        self.device.synchronize()
        if (graph := self.device.capture(context.enqueue)) is None:
            self.capturable = False
            return
        self._graphs[launch.key] = graph, context
        if len(self._graphs) > MAX_GRAPHS:
            self.device.discard(self._graphs.popitem(last=False)[1][0])


def _save_runtime_cache(device: Device, kernels: Any, path: Path) -> None:
    """Save the compiled kernels. If the bundle's folder cannot be written, the next start is only slower."""
    with suppress(QsampleError), device.current():
        if (content := kernels.serialize()) is not None:
            with staged_file(path) as partial:
                partial.write_bytes(content)
