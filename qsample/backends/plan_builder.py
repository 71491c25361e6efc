"""The process that builds a plan from a bundle's `model.onnx`. With tensorrt-rtx it needs no GPU."""

import signal
import sys
from pathlib import Path
from typing import Any

from qsample.backends.plan import REFUSED, import_tensorrt, make_logger, profiles
from qsample.bundle import Bundle, Manifest
from qsample.errors import QsampleError
from qsample.progress import make_bar


def build(bundle: Bundle, target: Path, max_slots: int, progress: bool) -> None:
    trt = import_tensorrt()
    logger = make_logger(trt)
    try:
        builder = trt.Builder(logger)
    except (TypeError, RuntimeError) as error:
        raise QsampleError(
            f"{trt.__name__} cannot start ({logger.errors()}). `tensorrt` needs an NVIDIA GPU; `tensorrt-rtx` does not."
        ) from error
    network, _parser = _parse(trt, builder, logger, bundle.graph())  # the parser owns the weights
    config = _configure(trt, builder, network, bundle.manifest, max_slots)
    monitor = _monitor(trt, progress)
    config.progress_monitor = monitor
    try:
        plan = builder.build_serialized_network(network, config)
    finally:
        monitor.bar.close()
    if plan is None or plan.nbytes == 0:
        raise QsampleError(f"TensorRT built no plan from {bundle.graph()}: {logger.errors()}")
    if unused := [text for _, text in logger.messages if "Unused Input" in text]:
        raise QsampleError(f"TensorRT ignores an input of {bundle.graph()}, so the plan would be wrong: {unused[0]}")
    try:
        target.write_bytes(plan)
    except OSError as error:
        raise QsampleError(f"cannot write the plan into {bundle.path}: {error.strerror}") from error


def _parse(trt: Any, builder: Any, logger: Any, graph: Path) -> tuple[Any, Any]:
    # TensorRT 10 must be told to keep the graph's types; 11 and RTX always do.
    typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if typed is None else 1 << int(typed))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(graph)):
        found = [parser.get_error(i) for i in range(min(3, parser.num_errors))]
        causes = "; ".join(f"{e.node_operator()} {e.node_name()}: {e.desc()}".strip() for e in found)
        raise QsampleError(f"TensorRT cannot parse {graph}: {causes or logger.errors()}")
    return network, parser


def _configure(trt: Any, builder: Any, network: Any, manifest: Manifest, max_slots: int) -> Any:
    config = builder.create_builder_config()
    if hasattr(trt.BuilderFlag, "TF32"):
        config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and it would round float32 products to 10 bits
    for shapes in filter(None, profiles(manifest, max_slots)):  # a graph with no dynamic axis needs none
        profile = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            if tensor.name in shapes:
                profile.set_shape(tensor.name, *shapes[tensor.name])
        config.add_optimization_profile(profile)
    return config


def _monitor(trt: Any, visible: bool) -> Any:
    class Monitor(trt.IProgressMonitor):
        """One bar for the outermost phase, named after the innermost."""

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.bar = make_bar("compile", 1, visible)
            self.outermost = ""

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            if not parent:
                self.outermost = name
                self.bar.reset(max(1, steps))
            self.bar.set_description_str(name, refresh=False)

        def step_complete(self, name: str, step: int) -> bool:
            self.bar.update(step + 1 - self.bar.n if name == self.outermost else 0)
            return True

        def phase_finish(self, name: str) -> None:
            if name == self.outermost:
                self.bar.update((self.bar.total or 0) - self.bar.n)

    return Monitor()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        build(Bundle(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "1")
    except QsampleError as refusal:
        print(refusal)
        sys.exit(REFUSED)
