"""setup.py, on a source that draws a warning: a user gets the kernels, and our own CI a failure."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("settings", "status", "libraries"),
    [
        ({"CI": "true"}, 0, 1),
        ({"QSAMPLE_STRICT_BUILD": "1"}, 1, 0),
        ({"CC": "no-such-compiler"}, 0, 0),
        ({"CC": "no-such-compiler", "QSAMPLE_STRICT_BUILD": "1"}, 1, 0),
    ],
    ids=str,
)
def test_only_a_strict_build_fails(tmp_path, settings, status, libraries):
    shutil.copy(Path(__file__).parents[2] / "setup.py", tmp_path)
    (tmp_path / "qsample/kernels").mkdir(parents=True)
    (tmp_path / "qsample/kernels/warned.c").write_text("int one(int unread) { return 1; }\n")
    environment = os.environ | {"QSAMPLE_STRICT_BUILD": ""} | settings
    done = subprocess.run([sys.executable, "setup.py", "build_ext"], cwd=tmp_path, env=environment, capture_output=True)
    assert (done.returncode, len(list(tmp_path.rglob("library*.so")))) == (status, libraries), done.stderr
