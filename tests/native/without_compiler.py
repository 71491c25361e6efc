"""Run by tox's `small` environment: with no C compiler, qsample installs, says so, and runs on the stock kernels."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]

with tempfile.TemporaryDirectory() as folder:
    source = shutil.copytree(ROOT, Path(folder) / "source", ignore=shutil.ignore_patterns(".*", "build", "examples"))
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--force-reinstall", source]
    subprocess.run(install, env=os.environ | {"CC": "no-such-compiler", "QSAMPLE_STRICT_BUILD": ""}, check=True)

    def qsample(*arguments):
        command = [Path(sys.executable).with_name("qsample"), *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=folder, check=True)

    assert "were not built" in qsample("env").stdout
    generated = qsample("generate", "--model", ROOT / "tests/stored/format-1", "--prompt", "Hi", "--max-tokens", "2")
    assert len([line for line in generated.stderr.splitlines() if "were not built" in line]) == 1, generated.stderr
print("With no compiler, the stock kernels run.")
