"""A bundle's TensorRT plan, and the record of what it was built for."""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from qsample.bundle import PORTABLE, Bundle, checksum
from qsample.errors import QsampleError, first_line
from qsample.params import check_int
from qsample.staging import staged_file

PLAN = "model.plan"
PLAN_RECORD = "model.plan.json"
REFUSED = 3  # the builder's exit status when it has printed a reason
PREFILL, DECODE = 0, 1  # the optimization profiles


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
    trt = import_tensorrt()
    with staged_file(bundle.path / PLAN_RECORD) as record, staged_file(bundle.path / PLAN) as partial:
        partial.touch()
        arguments = [bundle.path, partial, max_slots, int(progress)]
        command = [sys.executable, "-P", "-m", "qsample.backends.plan_builder", *map(str, arguments)]
        child = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if child.returncode:
            crash = f"{trt.__name__} died while building a plan of {bundle.path} (status {child.returncode})"
            raise QsampleError(child.stdout.strip() if child.returncode == REFUSED else crash)
        facts = {"format_version": 1, **built_for(trt, bundle), "max_slots": max_slots}
        record.write_text(json.dumps(facts | {"xxh3_128": checksum(partial).xxh3_128}, indent=1) + "\n")
    return bundle.path / PLAN


def built_for(trt: Any, bundle: Bundle) -> dict[str, Any]:
    """What a plan depends on."""
    graph = [bundle.manifest.files[name].xxh3_128 for name in bundle.manifest.graphs[PORTABLE]]
    return {"library": f"{trt.__name__} {trt.__version__}", "graph": " ".join(graph)}
