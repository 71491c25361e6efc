"""The files of the C library's project."""

from pathlib import Path

from qsample import kernels
from qsample.sdk.writing import Files, files_in


def files() -> Files:
    own = files_in(Path(__file__).with_name("c"), "*")
    of_kernels = files_in(Path(kernels.__file__).parent, "*.c", "*.h")
    return own | {f"src/kernels/{name}": content for name, content in of_kernels.items()}
