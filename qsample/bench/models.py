"""Each contender's build of the model, made once and kept in the user's cache."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from qsample.errors import QsampleError
from qsample.exporter.checkpoint import find
from qsample.runtime.locate import cache_entry, cached_export

GENAI = "onnxruntime-genai"


def installed(peer: str) -> bool:
    return find_spec(peer.replace("-", "_")) is not None


def qsample_model(model: str, max_context: int) -> Path:
    return cached_export(model, max_context=max_context)


def genai_model(model: str) -> Path:
    from qsample.staging import staged_folder

    checkpoint = find(model)
    folder = cache_entry(checkpoint, GENAI)
    if not folder.exists():
        with staged_folder(folder) as partial:
            command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", str(checkpoint.folder)]
            command += ["-o", str(partial), "-c", str(partial / "cache"), "-p", "fp32", "-e", "cpu"]
            built = subprocess.run([*command, "--extra_options", "hf_token=false"], capture_output=True, text=True)
            if built.returncode:
                raise QsampleError(f"{GENAI} cannot build {model}: {built.stderr.strip().splitlines()[-1]}")
    return folder
