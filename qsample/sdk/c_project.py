"""The files of the C library's project."""

from pathlib import Path

from qsample import kernels
from qsample.sdk import c_names, c_parameters
from qsample.sdk.writing import Files, files_in


def files() -> Files:
    own = files_in(Path(__file__).with_name("c"), "*")
    of_kernels = files_in(Path(kernels.__file__).parent, "*.c", "*.h")
    project = (
        own | dict(c_parameters.files()) | {f"src/kernels/{name}": content for name, content in of_kernels.items()}
    )
    sources = [content for name, content in project.items() if name.startswith("src/") and name.endswith(".c")]
    return project | {
        "src/private_names.h": c_names.private_names(sources),
        "src/qsample.def": c_names.module_definition(own["include/qsample.h"]),
    }
