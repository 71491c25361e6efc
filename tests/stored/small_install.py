"""Run by tox's `small` environment: a wheel with only requirements-run.txt runs a bundle."""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent


def qsample(*arguments):
    with tempfile.TemporaryDirectory() as elsewhere:
        command = [Path(sys.executable).with_name("qsample"), *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=elsewhere)


assert not any(map(find_spec, ["torch", "transformers", "onnx"]))
assert (Path(find_spec("qsample").origin).parent / "recipes" / "gemma.toml").is_file()

for name in ("format-1", "format-3-program"):
    generated = qsample("generate", "--model", HERE / name, "--input", HERE / "requests.jsonl", "--json")
    assert generated.returncode == 0, generated.stderr
    tokens = [json.loads(line)["token_ids"] for line in generated.stdout.splitlines()]
    assert tokens == json.loads((HERE / f"{name}.json").read_text())

environment = qsample("env").stdout
assert "onnxruntime" in environment and "kernels/library" in environment
refused = qsample("export-sampler", "--vocab-size", "8", "-o", "out")
assert refused.returncode == 1
assert "which is not installed" in refused.stderr, refused.stderr

with tempfile.TemporaryDirectory() as project:
    assert qsample("sdk", "c", "-o", project).returncode == 0
    written = {path.relative_to(project) for path in Path(project).rglob("*")}
sdk, kernels = HERE.parents[1] / "qsample/sdk/c", HERE.parents[1] / "qsample/kernels"
assert written > {path.relative_to(sdk) for path in sdk.rglob("*")}
assert written > {"src/kernels" / path.relative_to(kernels) for path in kernels.rglob("*.[ch]")}
print("The small install runs a bundle, and writes the C library's project.")
