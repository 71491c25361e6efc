"""Write a model into a Triton model repository."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from qsample.bundle import Bundle
from qsample.errors import ParameterError, QsampleError
from qsample.staging import staged_folder
from qsample.triton.protocol import INPUTS, OUTPUTS, Tensor

CONFIG, VERSION = "config.pbtxt", "1"
BUNDLE, DRAFT = "bundle", "draft"  # folders within the version's
_PROGRAM = "from qsample.triton.model import TritonPythonModel  # noqa: F401\n"


def check_place(repository: Path, name: str) -> Path:
    """The model's folder. Other models in the repository are left alone."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,127}", name, re.ASCII):
        raise ParameterError(f"name must be letters, digits, '.', '_' and '-', got {name!r:.60}", field="name")
    folder = repository / name
    program = folder / VERSION / "model.py"
    if folder.exists() and not (program.is_file() and program.read_bytes() == _PROGRAM.encode()):
        raise QsampleError(f"{folder} is not a model that qsample wrote, so it is left alone. Give another --name.")
    return folder


def write_model(folder: Path, bundles: Mapping[str, Bundle], settings: Mapping[str, object]) -> None:
    """`bundles` are copied in, by folder. Files that the user added to an earlier model here are kept."""
    for bundle in bundles.values():
        if folder.resolve().is_relative_to(bundle.path.resolve()):
            raise QsampleError(f"the repository cannot lie inside the bundle {bundle.path}")
    with staged_folder(folder) as staged:
        if folder.exists():
            ours = {str(folder / VERSION): (BUNDLE, DRAFT)}
            shutil.copytree(folder, staged, True, lambda place, _: ours.get(str(place), ()), dirs_exist_ok=True)
        for name, bundle in bundles.items():
            shutil.copytree(bundle.path, staged / VERSION / name)
        (staged / VERSION / "model.py").write_bytes(_PROGRAM.encode())
        (staged / CONFIG).write_text(_config(settings), encoding="utf-8")


def _config(settings: Mapping[str, object]) -> str:
    def port(name: str, tensor: Tensor) -> str:
        return f'name: "{name}" data_type: TYPE_{tensor.type} dims: {list(tensor.dims)}'

    lines = [
        'backend: "python"',
        "max_batch_size: 1  # of a request. qsample puts all requests in one continuous batch.",
        "model_transaction_policy { decoupled: true }",
        "instance_group { count: 1 kind: KIND_CPU }  # the parameter `backend` says where the model runs",
        *(
            f'parameters {{ key: "{key}" value {{ string_value: {json.dumps(str(value), ensure_ascii=False)} }} }}'
            for key, value in settings.items()
            if value is not None
        ),
        *(f"input {{ {port(*each)} optional: true }}" for each in INPUTS.items()),
        *(f"output {{ {port(*each)} }}" for each in OUTPUTS.items()),
    ]
    return "\n".join(lines) + "\n"
