"""What the back end that is timed needs: its export target, and for TensorRT a plan. None stands for the CPU's best."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

from qsample import user_cache
from qsample.backends.tensorrt import plan
from qsample.bundle import Bundle
from qsample.errors import QsampleError
from qsample.options import Options
from qsample.staging import staged_folder
from qsample.support import SUPPORT

ONNXRUNTIME_CUDA = "onnxruntime-cuda"
QNN = "qnn"  # its batch is static, so each number of slots needs an export
PLAN_SLOTS = 16  # the fewest that a plan is built for, which is the default of `qsample compile`


def target_of(backend: str | None) -> str | None:
    """The target that is made for this back end, or None if it runs a default bundle."""
    others = (target for target in SUPPORT if target not in Options().targets)
    return next((target for target in others if SUPPORT[target].backend == backend), None)


def runnable(folder: Path, backend: str, slots: int) -> Path:
    """The bundle at `folder`, or a copy of it in the user's cache if it lacks a plan that `backend` needs."""
    if backend != "tensorrt":
        return folder
    bundle, most = Bundle(folder), max(slots, PLAN_SLOTS)
    if _has_plans(bundle, slots):
        return folder
    copy = user_cache.entry(folder.name, ("plan", most, [rank.manifest.files for rank in bundle.ranks]))
    if not copy.exists():
        with staged_folder(copy) as partial:
            shutil.copytree(folder, partial, ignore=shutil.ignore_patterns(f"{plan.PLAN}*"), dirs_exist_ok=True)
    if not _has_plans(Bundle(copy), slots):  # a new copy, or one that was built for another GPU or release
        print(f"Compiling {folder.name} for {most} slots once, into {copy}", file=sys.stderr)
        for rank in Bundle(copy).ranks:
            plan.compile_bundle(rank, max_slots=most)
    return copy


def _has_plans(bundle: Bundle, slots: int) -> bool:
    trt = plan.import_tensorrt()
    with suppress(QsampleError):
        return all(plan.check_plan(trt, rank, slots) for rank in bundle.ranks)
    return False
