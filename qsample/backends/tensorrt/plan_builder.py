"""The process that builds a plan from one of a bundle's graphs. With tensorrt-rtx it needs no GPU."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from qsample.backends.runner import read_by_scorer
from qsample.backends.tensorrt.plan import REFUSED, import_tensorrt, is_rtx, make_logger, source_graphs
from qsample.backends.tensorrt.plan_attention import attend_by_lengths
from qsample.backends.tensorrt.plan_profiles import Shapes, profiles
from qsample.bundle import Bundle
from qsample.bundle.manifest import STEP
from qsample.errors import QsampleError
from qsample.options import PORTABLE
from qsample.progress import make_bar


def build(bundle: Bundle, name: str, target: Path, max_slots: int, progress: bool, capabilities: Sequence[str]) -> None:
    trt = import_tensorrt()
    logger, graph = make_logger(trt), bundle.graph(name)
    try:
        builder = trt.Builder(logger)
    except (TypeError, RuntimeError) as error:
        raise QsampleError(
            f"{trt.__name__} cannot start ({logger.errors()}). `tensorrt` needs an NVIDIA GPU; `tensorrt-rtx` does not."
        ) from error
    network, _parser = _parse(trt, builder, logger, graph)  # the parser owns the weights
    if is_rtx(trt) and name != PORTABLE:
        attend_by_lengths(trt, network)
    if name == (graphs := source_graphs(trt, bundle))[STEP].name:
        _expose(network, [port.name for port in read_by_scorer(graphs)])
    config = _configure(trt, builder, network, profiles(bundle.manifest, max_slots, name), capabilities)
    if bundle.manifest.options.sparsity:
        config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
    # TensorRT 10.16 allows collectives only as a preview. Later releases and TensorRT-RTX have no such name.
    if bundle.manifest.options.tensor_parallel > 1 and hasattr(trt.PreviewFeature, "MULTIDEVICE_RUNTIME_10_16"):
        config.set_preview_feature(trt.PreviewFeature.MULTIDEVICE_RUNTIME_10_16, True)
    with make_bar("compile", 1, progress) as bar:
        config.progress_monitor = _monitor = _make_monitor(trt, bar)  # the configuration does not keep it alive
        plan = builder.build_serialized_network(network, config)
    if plan is None or plan.nbytes == 0:
        raise QsampleError(f"TensorRT built no plan from {graph}: {logger.errors()}")
    # A step takes every input of its processors, though only its dense graph may read some.
    spare = tuple(f": {port.name}" for port in bundle.manifest.processing.inputs(bundle.manifest.vocab_size))
    if unused := [text for _, text in logger.messages if "Unused Input" in text and not text.endswith(spare)]:
        raise QsampleError(f"TensorRT ignores an input of {graph}, so the plan would be wrong: {unused[0]}")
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


def _expose(network: Any, names: list[str]) -> None:
    """Make outputs of the inner tensors that have these names."""
    for tensor in [layer.get_output(index) for layer in network for index in range(layer.num_outputs)]:
        if tensor.name in names:
            network.mark_output(tensor)


def _configure(trt: Any, builder: Any, network: Any, ranges: list[Shapes], capabilities: Sequence[str]) -> Any:
    config = builder.create_builder_config()
    if hasattr(trt.BuilderFlag, "TF32"):
        config.clear_flag(trt.BuilderFlag.TF32)  # TF32 is on by default, and would round float32 products to 10 bits
    if capabilities:
        config.num_compute_capabilities = len(capabilities)
        for index, capability in enumerate(capabilities):
            config.set_compute_capability(getattr(trt.ComputeCapability, capability), index)
    for shapes in filter(None, ranges):  # a graph with no dynamic axis needs no profile
        profile = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            if tensor.name in shapes:
                profile.set_shape(tensor.name, *shapes[tensor.name])
        config.add_optimization_profile(profile)
    return config


def _make_monitor(trt: Any, bar: tqdm) -> Any:
    class Monitor(trt.IProgressMonitor):
        """Shows the progress of a build's outermost phase, under the name of its innermost phase."""

        outermost = ""

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            if not parent:
                self.outermost = name
                bar.reset(max(1, steps))
            bar.set_description_str(name, refresh=False)

        def step_complete(self, name: str, step: int) -> bool:
            bar.update(step + 1 - bar.n if name == self.outermost else 0)
            return True

        def phase_finish(self, name: str) -> None:
            if name == self.outermost:
                bar.update((bar.total or 0) - bar.n)

    return Monitor()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    folder, graph_name, output, slots, shows_progress, *gpus = sys.argv[1:]
    try:
        build(Bundle(folder), graph_name, Path(output), int(slots), shows_progress == "1", gpus)
    except QsampleError as refusal:
        print(refusal)
        sys.exit(REFUSED)
