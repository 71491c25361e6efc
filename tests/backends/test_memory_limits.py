"""Slots that the process may not reserve are refused with a message, however much memory the machine has free."""

import errno
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from qsample import LLM, QsampleError
from qsample.backends import host

CAPPED = """
import resource, sys
from types import SimpleNamespace
import psutil
from qsample.cli import main

resource.setrlimit(getattr(resource, sys.argv.pop(1)), (3 << 30, 3 << 30))
psutil.virtual_memory = lambda: SimpleNamespace(available=1 << 40)
main()
"""


@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_3000_slots_under_a_3_gb_cap(bundle, limit):
    flags = ["--model", bundle("long-gemma4"), "--slots", "3000", "--threads", "1", "--prompt", "Hi"]
    command = [sys.executable, "-c", CAPPED, limit, "generate", *flags, "--max-tokens", "4"]
    assert subprocess.run(command, capture_output=True, timeout=120).returncode == 0  # pages take only what is used
    done = subprocess.run([*command, "--backend", "onnxruntime"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.search(r"3000 slots need .* and [0-2]\.\d GiB of host memory is free: \d+ slots would fit", done.stderr)


def test_so_are_those_that_the_kernel_refuses_for_a_reason_of_its_own(bundle, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    folder = bundle("llama")
    monkeypatch.setattr(host, "mmap", SimpleNamespace(mmap=refuse, ACCESS_COPY=None))
    with pytest.raises(QsampleError, match="cannot reserve memory for 8 slots") as caught:
        LLM(folder)
    assert caught.value.field == "slots"
