"""A bundle's TensorRT plan, and the record of what it was built for."""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from qsample.backends.cuda import Driver
from qsample.bundle import PORTABLE, Bundle, Manifest, checksum
from qsample.errors import QsampleError, first_line
from qsample.params import check_int
from qsample.signature import BATCH, BIASES, MASKS, MAX_LIST, POSITIONS, SEQUENCE, STOPS
from qsample.staging import staged_file

PLAN = "model.plan"
PLAN_RECORD = "model.plan.json"
REFUSED = 3  # the builder's exit status when it has printed a reason
PREFILL, DECODE = 0, 1  # the optimization profiles
RECORD_VERSION = 1
ANY_GPU = "any that tensorrt_rtx supports"  # it builds without looking at one, and finishes compiling at load
Shape = tuple[int, ...]


def profiles(manifest: Manifest, max_slots: int) -> list[dict[str, tuple[Shape, ...]]]:
    """For PREFILL and DECODE, each dynamic input's least, typical and greatest shape. One profile if they are equal."""
    chunk, positions = manifest.max_chunk, manifest.options.speculative_tokens + 1
    lists = {BIASES: (1, 1, MAX_LIST), STOPS: (1, 1, MAX_LIST), MASKS: (1, 1, max_slots * positions)}

    def shapes(sizes: dict[str, Shape]) -> dict[str, tuple[Shape, ...]]:
        return {
            port.name: tuple(zip(*(sizes[a] if isinstance(a, str) else (a,) * 3 for a in port.shape), strict=True))
            for port in manifest.signature.graph_inputs
            if any(isinstance(axis, str) for axis in port.shape)
        }

    prefill = shapes(
        {BATCH: (1, 1, max_slots), SEQUENCE: (1, min(128, chunk), chunk), POSITIONS: (1, 1, positions), **lists}
    )
    decode = shapes({BATCH: (1, max_slots, max_slots), SEQUENCE: (1, 1, 1), POSITIONS: (1, 1, 1), **lists})
    return [prefill] if prefill == decode else [prefill, decode]


def has_gpu() -> bool:
    try:
        Driver()
    except QsampleError:
        return False
    return True


def is_rtx(trt: Any) -> bool:
    return trt.__name__ == "tensorrt_rtx"


def import_tensorrt() -> ModuleType:
    for name in ("tensorrt", "tensorrt_rtx"):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name != name:
                raise QsampleError(f"{name} is installed but does not load: {first_line(error)}") from error
        except (ImportError, OSError) as error:
            raise QsampleError(f"{name} is installed but does not load: {first_line(error)}") from error
    raise QsampleError(
        "TensorRT is not installed. Run `pip install tensorrt`, or `pip install tensorrt-rtx`, which builds "
        "plans without a GPU (the extras `tensorrt` and `tensorrt-rtx`)."
    )


def make_logger(trt: Any) -> Any:
    """A logger that keeps warnings and errors in `.messages`."""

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


def compile_bundle(bundle: Bundle, *, max_slots: int = 16, progress: bool = False) -> Path:
    """Build in a child process: TensorRT can crash on a graph that it dislikes, and a build does not heed Ctrl-C."""
    check_int("max_slots", max_slots, 1, 4096)
    max_slots = bundle.manifest.options.batch_size or max_slots
    trt = import_tensorrt()
    try:
        facts = {"format_version": RECORD_VERSION, **built_for(trt, bundle), "max_slots": max_slots}
    except QsampleError as error:
        raise QsampleError(
            f"`tensorrt` builds a plan for the GPU at hand (`tensorrt-rtx` needs none): {error}"
        ) from error
    with staged_file(bundle.path / PLAN_RECORD) as record, staged_file(bundle.path / PLAN) as partial:
        partial.touch()
        arguments = [bundle.path, partial, max_slots, int(progress)]
        command = [sys.executable, "-P", "-m", "qsample.backends.plan_builder", *map(str, arguments)]
        child = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if child.returncode:
            crash = f"{trt.__name__} died while building a plan of {bundle.path} (status {child.returncode})"
            raise QsampleError(child.stdout.strip() if child.returncode == REFUSED else crash)
        record.write_text(json.dumps(facts | {"xxh3_128": checksum(partial).xxh3_128}, indent=1) + "\n")
    return bundle.path / PLAN


def built_for(trt: Any, bundle: Bundle) -> dict[str, Any]:
    """What a plan depends on."""
    graph = [bundle.manifest.files[name].xxh3_128 for name in bundle.manifest.graphs[PORTABLE]]
    gpu = ANY_GPU if is_rtx(trt) else str(Driver().gpus()[0])
    return {"library": f"{trt.__name__} {trt.__version__}", "gpu": gpu, "graph": " ".join(graph)}


def recompile(bundle: Bundle, problem: str, flags: str = "") -> QsampleError:
    command = f"qsample compile --model {bundle.path}{flags}"
    return QsampleError(f"the bundle's TensorRT plan {problem}. To recompile, run `{command}`.")


def check_plan(trt: Any, bundle: Bundle, slots: int) -> dict[str, Any]:
    """The plan's record, if the plan is for this library, GPU and graph, and has room for `slots`."""
    if not (bundle.path / PLAN).is_file():
        raise recompile(bundle, "is missing")
    record = _read_record(bundle)
    here = built_for(trt, bundle)
    for key, preposition in (("library", "with"), ("gpu", "for")):
        if record[key] != here[key]:
            raise recompile(bundle, f"was built {preposition} {record[key]}, and this machine has {here[key]}")
    if record["graph"] != here["graph"]:
        raise recompile(bundle, "was built from another graph")
    if slots > record["max_slots"]:
        raise recompile(bundle, f"takes at most {record['max_slots']} slots, not {slots}", f" --max-slots {slots}")
    if is_rtx(trt):
        _check_portable(trt, bundle)
    return record


def read_plan(bundle: Bundle, record: dict[str, Any]) -> bytes:
    content = _read(bundle)
    if xxhash.xxh3_128_hexdigest(content) != record["xxh3_128"]:
        raise recompile(bundle, "is damaged: it does not match its checksum")
    return content


def _read(bundle: Bundle, size: int = -1) -> bytes:
    try:
        with (bundle.path / PLAN).open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise recompile(bundle, f"cannot be read: {error.strerror}") from error


def _read_record(bundle: Bundle) -> dict[str, Any]:
    kinds = {"format_version": int, "library": str, "gpu": str, "graph": str, "max_slots": int, "xxh3_128": str}
    try:
        record = json.loads((bundle.path / PLAN_RECORD).read_bytes())
    except (OSError, ValueError, RecursionError):
        record = None
    if not isinstance(record, dict) or any(type(record.get(key)) is not kind for key, kind in kinds.items()):
        raise recompile(bundle, f"has a missing or damaged {PLAN_RECORD}")
    if record["format_version"] != RECORD_VERSION:
        raise recompile(bundle, "was recorded by another release of qsample")
    return record


def _check_portable(trt: Any, bundle: Bundle) -> None:
    """Only TensorRT-RTX knows which GPUs and drivers its plans reach. It tells from the plan's header."""
    logger = make_logger(trt)
    try:
        runtime = trt.Runtime(logger)
    except (TypeError, RuntimeError) as error:
        raise QsampleError(f"{trt.__name__} cannot start: {logger.errors()}") from error
    header = _read(bundle, runtime.engine_header_size)
    if len(header) < runtime.engine_header_size:
        raise recompile(bundle, "is damaged: it is cut short")
    validity, diagnostics = runtime.get_engine_validity(header)
    if validity == trt.EngineValidity.INVALID:
        cause = f"{trt.__name__} diagnostics {int(diagnostics):#x}; `tensorrt` supports more GPUs"
        raise recompile(bundle, f"is damaged, or cannot run on {Driver().gpus()[0]} with this driver ({cause})")
