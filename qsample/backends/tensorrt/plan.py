"""A bundle's TensorRT plans, and the record of what they were built for."""

import importlib
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec
import xxhash
from packaging.version import Version

from qsample.backends.cuda.driver import Driver, Gpu
from qsample.bundle import Bundle, Runnable, Runtime, checksum
from qsample.bundle.manifest import DECODE, DENSE, ENCODER, SCORE, STEP
from qsample.errors import ParameterError, QsampleError, first_line
from qsample.options import PORTABLE
from qsample.params import check_int
from qsample.staging import staged_file

PLAN = "model.plan"
# The plans' files, by the purpose of the graph that each is built from.
PLANS = {STEP: PLAN, DENSE: "model.plan.dense", SCORE: "model.plan.score", ENCODER: "model.plan.encoder"}
PLAN_RECORD = "model.plan.json"
RUNTIME_CACHE = "model.plan.cache"
CHECKSUMS = {purpose: f"{purpose}_xxh3_128" for purpose in PLANS} | {STEP: "xxh3_128"}  # the record's field for each
REFUSED = 3  # the builder's exit status when it has printed a reason
RECORD_VERSION = 1
ANY_GPU = "any that tensorrt_rtx supports"  # it builds with no GPU, and finishes compiling at load
WITH_TURING = ["SM75", "SM80", "SM86", "SM89", "SM120"]  # tensorrt_rtx builds for the last four by default
SHARDS_TENSORRT = "10.16"  # the first release with collective layers and `set_communicator`
WITHOUT_SHARDS = "export with --pipeline-parallel in place of --tensor-parallel"


class Record(msgspec.Struct, omit_defaults=True):
    """What a bundle's plans were built for, and their checksums, as `model.plan.json` holds them."""

    format_version: int
    library: str
    gpu: str
    graph: str  # the checksums of the graphs and their weights
    max_slots: int
    xxh3_128: str
    dense_xxh3_128: str = ""
    score_xxh3_128: str = ""
    encoder_xxh3_128: str = ""


def has_gpu() -> bool:
    try:
        Driver()
    except QsampleError:
        return False
    return True


def is_rtx(trt: Any) -> bool:
    return trt.__name__ == "tensorrt_rtx"


def source_graphs(trt: Any, bundle: Bundle) -> dict[str, Runnable]:
    """The graphs that the plans are built from, by purpose: the tensorrt target's graphs, or else `model.onnx`."""
    runtime = Runtime("tensorrt-rtx" if is_rtx(trt) else "tensorrt", trt.__version__, target="tensorrt")
    graphs = bundle.best_graphs(runtime)
    unwanted = (DECODE, SCORE) if graphs[STEP].name == PORTABLE else (DECODE,)  # scoring would add outputs
    return {purpose: graph for purpose, graph in graphs.items() if purpose not in unwanted}


def import_tensorrt() -> ModuleType:
    for name in ("tensorrt", "tensorrt_rtx"):
        try:
            return importlib.import_module(name)
        except (ImportError, OSError) as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == name):
                raise QsampleError(f"{name} is installed but does not load: {first_line(error)}") from error
    raise QsampleError(
        "TensorRT is not installed. Run `pip install tensorrt`, or `pip install tensorrt-rtx`, which builds "
        "plans without a GPU (the extras `tensorrt` and `tensorrt-rtx`)."
    )


def make_logger(trt: Any) -> Any:
    """Make a TensorRT logger that keeps warnings and errors in `.messages`."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.messages: list[tuple[bool, str]] = []  # (is an error, text)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.WARNING):
                self.messages.append((int(severity) <= int(trt.ILogger.ERROR), message))

        def errors(self) -> str:
            return "; ".join([text for is_error, text in self.messages if is_error][-3:]) or "it logged no reason"

    return Logger()


def compile_bundle(bundle: Bundle, *, max_slots: int = 16, turing: bool = False, progress: bool = False) -> Path:
    """Build the bundle's plans and their record. A failure leaves the earlier ones as they were."""
    check_int("max_slots", max_slots, 1, 4096)
    max_slots = bundle.manifest.options.batch_size or max_slots
    trt = import_tensorrt()
    graphs, capabilities = source_graphs(trt, bundle), _with_turing(trt, bundle) if turing else []
    try:
        facts = {"format_version": RECORD_VERSION, **_built_for(trt, bundle), "max_slots": max_slots}
    except QsampleError as error:
        raise QsampleError(
            f"`tensorrt` builds a plan for the GPU at hand (`tensorrt-rtx` needs none): {error}"
        ) from error
    _check_shard(trt, bundle, None if is_rtx(trt) else Driver().gpu())
    with ExitStack() as staged:
        record = staged.enter_context(staged_file(bundle.path / PLAN_RECORD))
        for purpose, graph in graphs.items():
            partial = staged.enter_context(staged_file(bundle.path / PLANS[purpose]))
            partial.touch()
            _run_builder(trt, bundle, graph.name, partial, max_slots, int(progress), *capabilities)
            facts[CHECKSUMS[purpose]] = checksum(partial).xxh3_128
        record.write_bytes(msgspec.json.format(msgspec.json.encode(Record(**facts)), indent=1) + b"\n")
        (bundle.path / RUNTIME_CACHE).unlink(missing_ok=True)
    return bundle.path / PLAN


def _with_turing(trt: Any, bundle: Bundle) -> list[str]:
    if not is_rtx(trt):
        raise ParameterError("--turing is for `tensorrt-rtx`: `tensorrt` builds for the GPU at hand", field="turing")
    if bundle.manifest.options.tensor_parallel > 1:
        raise ParameterError(f"Turing cannot join shards: leave out --turing, or {WITHOUT_SHARDS}", field="turing")
    options = bundle.manifest.options
    if options.dtype == "bfloat16" or options.quantize in ("int4", "fp8"):
        message = "Turing has no bfloat16, int4 or fp8: export in float16 or float32, and quantize only to int8"
        raise ParameterError(message, field="turing")
    return WITH_TURING


def _check_shard(trt: Any, bundle: Bundle, gpu: Gpu | None) -> None:
    """Refuse a shard, whose plan holds collectives, on a release of TensorRT or a GPU that cannot run them."""
    if bundle.manifest.options.tensor_parallel == 1:
        return
    if not is_rtx(trt) and Version(trt.__version__) < Version(SHARDS_TENSORRT):
        message = f"shards need tensorrt {SHARDS_TENSORRT} or later, and this is {trt.__version__}"
        raise QsampleError(f"{message}: upgrade it, or {WITHOUT_SHARDS}", field="backend")
    if gpu is not None and gpu.capability < (8, 0):
        message = f"TensorRT joins shards only from compute capability 8.0, and this GPU is {gpu}"
        raise QsampleError(f"{message}: {WITHOUT_SHARDS}", field="backend")


def _run_builder(trt: Any, bundle: Bundle, *arguments: object) -> None:
    """Build one plan in a child process, because TensorRT can crash on a graph and does not heed Ctrl-C."""
    command = [sys.executable, "-P", "-m", f"{__package__}.plan_builder", str(bundle.path), *map(str, arguments)]
    child = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if child.returncode:
        crash = f"{trt.__name__} died while building a plan of {bundle.path} (status {child.returncode})"
        raise QsampleError(child.stdout.strip() if child.returncode == REFUSED else crash)


def _built_for(trt: Any, bundle: Bundle) -> dict[str, Any]:
    """The fields of the record that must match for a plan to load: the library, the GPU and the graphs."""
    manifest = bundle.manifest
    files = [name for graph in source_graphs(trt, bundle).values() for name in manifest.graphs[graph.name]]
    checksums = " ".join(manifest.files[name].xxh3_128 for name in files)
    gpu = ANY_GPU if is_rtx(trt) else str(Driver().gpu())
    return {"library": f"{trt.__name__} {trt.__version__}", "gpu": gpu, "graph": checksums}


def recompile(bundle: Bundle, problem: str, flags: str = "") -> QsampleError:
    command = f"qsample compile --model {bundle.path}{flags}"
    return QsampleError(f"the bundle's TensorRT plan {problem}. To recompile, run `{command}`.")


def check_plan(trt: Any, bundle: Bundle, slots: int) -> Record:
    """Return the plan's record, or raise unless the plan suits this library, GPU and graph and has room for `slots`."""
    _check_shard(trt, bundle, Driver().gpu())
    if not (bundle.path / PLAN).is_file():
        raise recompile(bundle, "is missing")
    record = _read_record(bundle)
    here = _built_for(trt, bundle)
    for key, preposition in (("library", "with"), ("gpu", "for")):
        if (built := getattr(record, key)) != here[key]:
            raise recompile(bundle, f"was built {preposition} {built}, and this machine has {here[key]}")
    if record.graph != here["graph"]:
        raise recompile(bundle, "was built from another graph")
    for name in map(PLANS.__getitem__, source_graphs(trt, bundle)):
        if not (bundle.path / name).is_file():
            raise recompile(bundle, f"lacks its {name}")
    if slots > record.max_slots:
        raise recompile(bundle, f"takes at most {record.max_slots} slots, not {slots}", f" --max-slots {slots}")
    if is_rtx(trt):
        _check_portable(trt, bundle)
    return record


def max_slots(bundle: Bundle) -> int:
    return _read_record(bundle).max_slots


def read_plan(bundle: Bundle, record: Record, purpose: str) -> bytes:
    content = _read(bundle, PLANS[purpose])
    if xxhash.xxh3_128_hexdigest(content) != getattr(record, CHECKSUMS[purpose]):
        raise recompile(bundle, "is damaged: it does not match its checksum")
    return content


def _read(bundle: Bundle, name: str, size: int = -1) -> bytes:
    try:
        with (bundle.path / name).open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise recompile(bundle, f"cannot be read: {error.strerror}") from error


def _read_record(bundle: Bundle) -> Record:
    try:
        record = msgspec.json.decode((bundle.path / PLAN_RECORD).read_bytes(), type=Record)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise recompile(bundle, f"has a missing or damaged {PLAN_RECORD}") from error
    if record.format_version != RECORD_VERSION:
        raise recompile(bundle, "was recorded by another release of qsample")
    return record


def _check_portable(trt: Any, bundle: Bundle) -> None:
    """Ask TensorRT-RTX whether its plan can run on this GPU and driver, which it tells from the plan's header."""
    logger = make_logger(trt)
    try:
        runtime = trt.Runtime(logger)
    except (TypeError, RuntimeError) as error:
        raise QsampleError(f"{trt.__name__} cannot start: {logger.errors()}") from error
    header = _read(bundle, PLAN, runtime.engine_header_size)
    if len(header) < runtime.engine_header_size:
        raise recompile(bundle, "is damaged: it is cut short")
    validity, diagnostics = runtime.get_engine_validity(header)
    if validity == trt.EngineValidity.INVALID:
        cause = f"{trt.__name__} diagnostics {int(diagnostics):#x}; `tensorrt` supports more GPUs"
        gpu = Driver().gpu()
        flags = " --turing" if gpu.capability == (7, 5) else ""
        raise recompile(bundle, f"is damaged, or cannot run on {gpu} with this driver ({cause})", flags)
