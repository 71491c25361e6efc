"""Finds the packages, and builds the native kernels. setup.cfg has the rest."""

import os
from pathlib import Path

from setuptools import Extension, find_packages, setup

FOLDER = Path("qsample/kernels")
FLAGS = [
    *("-std=gnu11", "-D_GNU_SOURCE", "-O3", "-g0", "-fvisibility=hidden"),
    *("-ffp-contract=off", "-fno-fast-math", "-fno-math-errno"),  # the same bits on every machine
    *("-Wall", "-Wextra"),
]
STRICT_FLAGS = [*FLAGS, "-Werror"]

if __name__ == "__main__":
    # For qsample's own tests. A user's newer compiler may warn of more, and must still build the kernels.
    is_strict = os.environ.get("QSAMPLE_STRICT_BUILD") == "1"
    kernels = Extension(
        "qsample.kernels.library",  # ONNX Runtime loads it, and Python never imports it
        sources=sorted(map(str, FOLDER.rglob("*.c"))),
        depends=sorted(map(str, FOLDER.rglob("*.h"))),
        extra_compile_args=STRICT_FLAGS if is_strict else FLAGS,
        libraries=["m", "pthread"],
        py_limited_api=True,
        optional=not is_strict,  # with no compiler, the stock kernels run
    )
    setup(packages=[*find_packages(include=["qsample*"]), "qsample.recipes"], ext_modules=[kernels])
