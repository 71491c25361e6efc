"""Write a model into a Triton model repository."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import xxhash

from qsample.bundle import Bundle
from qsample.errors import ParameterError, QsampleError
from qsample.staging import staged_folder
from qsample.store.hub.contents import Contents, contents, write_contents
from qsample.store.replacing import compiled, keep_the_rest, replaceable_in, would_lose
from qsample.triton.protocol import INPUTS, OUTPUTS, Tensor

CONFIG, VERSION = "config.pbtxt", "1"
BUNDLE, DRAFT = "bundle", "draft"  # folders inside the version's folder
_PROGRAM_FILE = f"{VERSION}/model.py"
_PROGRAM = b"from qsample.triton.model import TritonPythonModel  # noqa: F401\n"


def check_place(repository: Path, name: str) -> Path:
    """Return the model's folder, after checking that writing there would harm no other model."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,127}", name, re.ASCII):
        raise ParameterError(f"name must be letters, digits, '.', '_' and '-', got {name!r:.60}", field="name")
    _replaceable(repository / name)
    return repository / name


def write_model(folder: Path, bundles: Mapping[str, Bundle], settings: Mapping[str, object]) -> None:
    """Write a model with a copy of each bundle, keyed by its folder. Files that the user added there are kept."""
    for bundle in bundles.values():
        if folder.resolve().is_relative_to(bundle.path.resolve()):
            raise QsampleError(f"the repository cannot lie inside the bundle {bundle.path}")
    files: Contents = {_PROGRAM_FILE: _PROGRAM, CONFIG: _with_checksum(_config(settings).encode())}
    for place, bundle in bundles.items():
        files |= {f"{VERSION}/{place}/{name}": file for name, file in (contents(bundle, {}) | compiled(bundle)).items()}
    with staged_folder(folder) as staged:
        write_contents(files, staged)
        keep_the_rest(folder, staged, _replaceable(folder))


def _replaceable(folder: Path) -> set[str]:
    """Return the files that qsample wrote here before. Raises if the model is not qsample's, or one was edited."""
    if not folder.exists():
        return set()
    program, config = folder / _PROGRAM_FILE, folder / CONFIG
    if not (program.is_file() and program.read_bytes() == _PROGRAM):
        raise QsampleError(f"{folder} is not a model that qsample wrote, so it is left alone. Give another --name.")
    if config.is_file() and (written := config.read_bytes()) != _with_checksum(written.partition(b"\n")[2]):
        raise would_lose(folder, CONFIG)
    return {_PROGRAM_FILE, CONFIG}.union(*(replaceable_in(folder, f"{VERSION}/{name}/") for name in (BUNDLE, DRAFT)))


def _with_checksum(config: bytes) -> bytes:
    checksum = xxhash.xxh3_64_hexdigest(config)
    return f"# qsample replaces this file only while the lines below have the checksum {checksum}.\n".encode() + config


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
