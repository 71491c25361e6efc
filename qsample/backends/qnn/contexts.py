"""Qualcomm's context binaries: a bundle's `npu` graphs compiled ahead of time, in a folder that no manifest lists."""

import json
from dataclasses import asdict
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import onnxruntime as ort

from qsample.backends.onnxruntime.cpu import session_options
from qsample.bundle import QNN_CONTEXT, Bundle, Runnable, Runtime, checksum
from qsample.bundle.manifest import DENSE
from qsample.errors import QsampleError, first_line
from qsample.params import check_int
from qsample.staging import staged_folder

RECORD = "context.json"
SOC_MODEL = 60  # QNN's number for Snapdragon X Elite


@cache
def import_qnn() -> ModuleType:
    try:
        import onnxruntime_qnn as qnn
    except ModuleNotFoundError as error:
        raise QsampleError("Qualcomm's NPU needs `pip install onnxruntime-qnn` (the extra `qnn`).") from error
    ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    return qnn


def qnn_runtime() -> Runtime:
    return Runtime("qnn", import_qnn().__version__, target="npu")


def _devices(kind: Any) -> list[Any]:
    name = import_qnn().EP_NAME
    return [each for each in ort.get_ep_devices() if each.ep_name == name and each.device.type == kind]


def has_npu() -> bool:
    return bool(_devices(ort.OrtHardwareDeviceType.NPU))


def open_on_npu(path: Path, threads: int | None, soc_model: int | None = None, compile_to: Path | None = None) -> Any:
    """Open a session with every node on the NPU, or on Qualcomm's simulator if this machine has no NPU."""
    qnn, options = import_qnn(), session_options(threads)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    if compile_to is not None:
        options.add_session_config_entry("ep.context_enable", "1")
        options.add_session_config_entry("ep.context_file_path", str(compile_to))
    settings = {"backend_path": qnn.get_qnn_htp_path()}
    if soc_model is not None or not has_npu():
        settings["soc_model"] = str(soc_model or SOC_MODEL)
    devices = _devices(ort.OrtHardwareDeviceType.NPU) or _devices(ort.OrtHardwareDeviceType.CPU)
    if not devices:
        raise QsampleError("onnxruntime-qnn finds no Qualcomm NPU, and has no simulator for this machine")
    options.add_provider_for_devices(devices[:1], settings)
    try:
        return ort.InferenceSession(path, options, enable_fallback=False)
    except Exception as error:
        raise QsampleError(f"onnxruntime-qnn {qnn.__version__} cannot load {path}: {first_line(error)}") from error


def compile_context(bundle: Bundle, soc_model: int | None = None) -> Path:
    """Compile the bundle's graphs for the chip `soc_model`, or else for this machine's NPU, or else for SOC_MODEL."""
    if soc_model is not None:
        check_int("soc_model", soc_model, 1, 9999)
    graphs = _npu_graphs(bundle)
    with staged_folder(bundle.path / QNN_CONTEXT) as folder:
        for purpose, graph in graphs.items():
            open_on_npu(graph.path, None, soc_model, compile_to=folder / f"{purpose}.onnx")
        record = _built_from(bundle) | {"files": _checksums(folder)}
        (folder / RECORD).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    return bundle.path / QNN_CONTEXT


def compiled_graphs(bundle: Bundle) -> dict[str, Path]:
    """The graphs that load the bundle's context binaries, by purpose. A stale or damaged binary is an error."""
    folder = bundle.path / QNN_CONTEXT
    if not (folder / RECORD).is_file():
        return {}

    def recompile(problem: str) -> QsampleError:
        command = f"qsample compile --model {bundle.path}"
        return QsampleError(f"the bundle's QNN context {problem}. Run `{command}`, or delete {folder}.")

    try:
        record, files = dict(json.loads((folder / RECORD).read_bytes())), _checksums(folder)
    except (OSError, TypeError, ValueError, RecursionError) as error:
        raise recompile(f"is damaged: {first_line(error)}") from error
    here = _built_from(bundle)
    if record.get("library") != here["library"]:
        raise recompile(f"was built with {record.get('library')!s:.60}, and this machine has {here['library']}")
    if record.get("graphs") != here["graphs"]:
        raise recompile("was built from another graph")
    if record.get("files") != files:
        raise recompile("is damaged: it does not match its checksums")
    return {purpose: folder / f"{purpose}.onnx" for purpose in _npu_graphs(bundle)}


def _npu_graphs(bundle: Bundle) -> dict[str, Runnable]:
    return {purpose: graph for purpose, graph in bundle.best_graphs(qnn_runtime()).items() if purpose != DENSE}


def _built_from(bundle: Bundle) -> dict[str, Any]:
    manifest = bundle.manifest
    names = sorted({name for graph in _npu_graphs(bundle).values() for name in manifest.graphs[graph.name]})
    graphs = {name: manifest.files[name].xxh3_128 for name in names}
    return {"library": f"onnxruntime-qnn {import_qnn().__version__}", "graphs": graphs}


def _checksums(folder: Path) -> dict[str, Any]:
    paths = (path for path in sorted(folder.iterdir()) if path.name != RECORD and path.is_file())
    return {path.name: asdict(checksum(path)) for path in paths}
