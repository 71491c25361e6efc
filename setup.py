"""Builds the native kernels. setup.cfg has the rest."""

from pathlib import Path

from setuptools import Extension, setup

FOLDER = Path("qsample/kernels")
FLAGS = [
    *("-std=gnu11", "-D_GNU_SOURCE", "-O3", "-g0", "-fvisibility=hidden"),
    *("-ffp-contract=off", "-fno-fast-math", "-fno-math-errno"),  # the same bits on every machine
    *("-Wall", "-Wextra", "-Werror"),
]

if __name__ == "__main__":
    kernels = Extension(
        "qsample.kernels.library",  # ONNX Runtime loads it, and Python never imports it
        sources=sorted(map(str, FOLDER.rglob("*.c"))),
        depends=sorted(map(str, FOLDER.rglob("*.h"))),
        extra_compile_args=FLAGS,
        libraries=["m", "pthread"],
        py_limited_api=True,
        optional=True,  # with no compiler, the stock kernels run
    )
    setup(ext_modules=[kernels])
