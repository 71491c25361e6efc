"""Stand-ins for TensorRT and for ONNX Runtime's GPU providers. They run the bundle's graph on the CPU, in the memory of
`fake_cuda`, and enforce the rules that the vendors document. Their public names are all the real libraries' names.
"""

import enum
import itertools
import json
import weakref
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort

from qsample.backends.onnxruntime.cpu import graph_source

CpuSession = ort.InferenceSession
HEADER = b"stand-in plan".ljust(64)
WORKSPACE = 4096


class Graph:
    def __init__(self, gpu, source, options):
        self.gpu, self.session = gpu, CpuSession(source, options, ["CPUExecutionProvider"])
        model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source, None, False)
        graph = model.graph
        self.types = {v.name: v.type.tensor_type.elem_type for v in graph.input}
        self.shapes = {v.name: [d.dim_value or None for d in v.type.tensor_type.shape.dim] for v in graph.input}
        self.outputs = [value.name for value in graph.output]
        self.in_place = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "TensorScatter"}
        self.control_flow = any(node.op_type in ("If", "Loop") for node in graph.node)

    def read(self, name, address, shape):
        return self.gpu.array(address, shape, onnx.helper.tensor_dtype_to_np_dtype(self.types[name])).copy()

    def run(self, feeds, addresses):
        """Only a TensorScatter's output may share memory with anything, and it must be on its input."""
        assert set(addresses) == {*self.types, *self.outputs}, "a tensor has no address"
        results = dict(zip(self.outputs, self.session.run(self.outputs, feeds), strict=True))
        for output, source in self.in_place.items():
            assert addresses[output] == addresses[source], f"{output} must be on {source}"
        spans = sorted((addresses[n], a.nbytes, n) for n, a in (feeds | results).items() if n not in self.in_place)
        for (start, size, name), (following, _, other) in itertools.pairwise(spans):
            assert start + size <= following, f"{name} overlaps {other}"
        for name, array in results.items():
            self.gpu.array(addresses[name], array.shape, array.dtype)[...] = array
        return results


def within(shape, least, greatest):
    return len(shape) == len(least) and all(a <= n <= b for a, n, b in zip(least, shape, greatest, strict=True))


def write_plan(path, graph, profiles, exposed=()):
    path.write_bytes(HEADER + json.dumps({"graph": str(graph), "profiles": profiles, "exposed": exposed}).encode())


class ILogger:
    ERROR, WARNING = 1, 2


class IRuntimeCache:
    def __init__(self):
        self._kernels = set()

    def deserialize(self, blob):
        is_ours = blob.startswith(HEADER)
        self._kernels |= set(json.loads(blob[len(HEADER) :])) if is_ours else set()
        return is_ours

    def serialize(self):
        return HEADER + json.dumps(sorted(self._kernels)).encode()


class IRuntimeConfig:
    cuda_graph_strategy = _allocation = _cache = None

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True

    def set_execution_context_allocation_strategy(self, strategy):
        self._allocation = strategy


class IExecutionContext:
    def __init__(self, engine, config):
        self._engine, self._graph, self._gpu = engine, engine._graph, engine._graph.gpu
        self._own_graphs = config.cuda_graph_strategy is not None
        assert self._gpu.rtx or not self._own_graphs, "only TensorRT-RTX has cuda_graph_strategy"
        self._has_memory, self._profile = config._allocation is None, 0
        self._shapes, self._addresses, self._version, self._ran_version = {}, {}, 0, None
        kernels = (config._cache or IRuntimeCache())._kernels
        self._gpu.counts["plans compiled at load"] += engine._name not in kernels
        kernels.add(engine._name)

    def set_optimization_profile_async(self, index, stream):
        self._gpu.stream(stream)
        self._profile, self._shapes = index, {}
        return index < len(self._engine._profiles)

    def set_device_memory(self, address, size):
        assert self._gpu.view(address, size).size >= WORKSPACE
        self._has_memory = True

    def set_input_shape(self, name, shape):
        fixed = self._graph.shapes[name]
        least, _, greatest = self._engine._profiles[self._profile].get(name, [fixed] * 3)
        if not within(shape, least, greatest):
            self._engine._logger.log(ILogger.ERROR, f"{name} is outside profile {self._profile}")
            return False
        self._shapes[name] = shape
        self._version += 1
        return True

    def set_tensor_address(self, name, address):
        assert address % 256 == 0, f"{name} is not on a 256-byte boundary"
        self._addresses[name] = address
        self._version += 1
        return name in self._graph.types or name in self._graph.outputs

    def execute_async_v3(self, handle):
        gpu, graph, stream = self._gpu, self._graph, self._gpu.stream(handle)
        assert self._has_memory
        shapes, addresses, version = dict(self._shapes), dict(self._addresses), self._version
        if stream.captured is not None:
            assert version == self._ran_version, "new shapes need one run before capture"
            if graph.control_flow or gpu.refuses_capture:
                stream.spoiled = True
                return False
        context = weakref.ref(self)

        def work():
            assert context() is not None, "the execution context is gone"
            assert context()._version == version, "the execution context has changed since this work was enqueued"
            graph.run({name: graph.read(name, addresses[name], shapes[name]) for name in graph.types}, addresses)

        self._ran_version = version
        if "step_status" in shapes:
            gpu.counts["dense runs"] += 1
        elif "input_ids" in shapes:
            gpu.runs.append((self._profile, *shapes["input_ids"]))
        gpu.counts["runs with TensorRT's own graphs"] += self._own_graphs
        stream.put(work)
        return True


class ICudaEngine:
    device_memory_size_v2 = WORKSPACE

    def __init__(self, gpu, logger, plan):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        source = graph_source(Path(plan["graph"]), plan["exposed"], options)
        self._graph, self._logger, self._profiles = Graph(gpu, source, options), logger, plan["profiles"]
        self._name = plan["graph"]

    def get_aliased_input_tensor(self, name):
        return self._graph.in_place.get(name)

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, config):
        self._graph.gpu.check_context()
        if not isinstance(config, IRuntimeConfig):
            strategy, config = config, IRuntimeConfig()
            config.set_execution_context_allocation_strategy(strategy)
        return IExecutionContext(self, config)


EngineValidity = enum.Enum("EngineValidity", ["VALID", "INVALID"])


class Runtime:
    engine_header_size = len(HEADER)

    def __init__(self, gpu, logger):
        self._gpu, self._logger = gpu, logger

    def get_engine_validity(self, header):
        assert self._gpu.rtx, "only TensorRT-RTX has get_engine_validity"
        return (EngineValidity.VALID, 0) if self._gpu.capability >= (8, 0) else (EngineValidity.INVALID, 2)

    def deserialize_cuda_engine(self, content):
        self._gpu.check_context()
        if self._gpu.refuses_plan:
            self._logger.log(ILogger.ERROR, "Serialization assertion failed")
            return None
        return ICudaEngine(self._gpu, self._logger, json.loads(content[len(HEADER) :]))


def tensorrt(gpu, name):
    gpu.rtx, gpu.runs, gpu.refuses_capture, gpu.refuses_plan = name == "tensorrt_rtx", [], False, False
    module = SimpleNamespace(__name__=name, __version__="11.0", ILogger=ILogger, Runtime=lambda log: Runtime(gpu, log))
    module.__spec__ = ModuleSpec(name, None)  # torch looks for it
    module.ExecutionContextAllocationStrategy = enum.Enum("ExecutionContextAllocationStrategy", ["USER_MANAGED"])
    if gpu.rtx:
        module.CudaGraphStrategy = enum.Enum("CudaGraphStrategy", ["WHOLE_GRAPH_CAPTURE"])
        module.EngineValidity = EngineValidity
    return module


class IOBinding:
    def __init__(self, graph):
        self._graph, self._feeds, self._addresses, self._outputs = graph, {}, {}, {}

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        """Reads now, on a stream of its own, as ONNX Runtime does when a node on the CPU needs the input."""
        assert (device_type, device_id, element_type) == ("cuda", 0, self._graph.types[name])
        self._feeds[name], self._addresses[name] = self._graph.read(name, buffer_ptr, shape), buffer_ptr

    def bind_output(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        assert (device_type, device_id) == ("cuda", 0)
        self._outputs[name], self._addresses[name] = (element_type, tuple(shape)), buffer_ptr

    def synchronize_outputs(self):
        pass


class InferenceSession:
    def __init__(self, gpu, source, options, providers):
        self._graph, self._options = Graph(gpu, source, options), dict(providers)
        self._providers = [name for name in self._options if name not in gpu.broken_providers]

    def get_providers(self):
        return [*self._providers, "CPUExecutionProvider"]

    def io_binding(self):
        return IOBinding(self._graph)

    def run_with_iobinding(self, binding, run_options=None):
        if options := self._options.get("TensorrtExecutionProvider"):
            least, greatest = (_shapes(options.get(f"trt_profile_{bound}_shapes", "")) for bound in ("min", "max"))
            for name, shape in self._graph.shapes.items():
                assert all(shape) or within(binding._feeds[name].shape, least[name], greatest[name]), name
        for name, array in self._graph.run(binding._feeds, binding._addresses).items():
            assert binding._outputs[name] == (onnx.helper.np_dtype_to_tensor_dtype(array.dtype), np.shape(array))


def _shapes(text):
    pairs = (entry.split(":") for entry in text.split(",") if entry)
    return {name: [int(size) for size in shape.split("x")] for name, shape in pairs}
