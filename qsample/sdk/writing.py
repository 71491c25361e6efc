"""Write a project's files into a folder, and never over a file that the user wrote or changed."""

import json
from collections.abc import Mapping
from pathlib import Path

import msgspec
import xxhash

from qsample.errors import QsampleError
from qsample.staging import staged_file
from qsample.store.replacing import would_lose

RECORD = ".qsample-sdk.json"  # the checksum of each file as it was written
Files = Mapping[str, bytes]  # by path within the project, with forward slashes


def files_in(folder: Path, *patterns: str) -> dict[str, bytes]:
    """The files within `folder`, at any depth, whose names match one of `patterns`."""
    paths = sorted(path for pattern in patterns for path in folder.rglob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def write_project(folder: Path, files: Files) -> None:
    """Replace what an earlier run wrote. The rest stays, such as a build folder, and so do unchanged files' times."""
    try:
        earlier = _read_record(folder)
        if not earlier and folder.exists() and any(folder.iterdir()):
            raise QsampleError(f"{folder} holds something else, so it is left alone. Write to a new or empty folder.")
        wanted = {name: _checksum(content) for name, content in files.items()}
        found = {name: _checksum((folder / name).read_bytes()) for name in earlier | wanted if (folder / name).exists()}
        for name, checksum in found.items():
            if checksum not in (earlier.get(name), wanted.get(name)):
                raise would_lose(folder, name)

        _write(folder / RECORD, json.dumps(wanted | found).encode())  # so that an interrupted run can be repeated
        for name, content in files.items():
            if found.get(name) != wanted[name]:
                _write(folder / name, content)
        for name in found.keys() - wanted.keys():
            (folder / name).unlink()
        _write(folder / RECORD, json.dumps(wanted, indent=1).encode())
    except OSError as error:
        raise QsampleError(f"cannot write {error.filename or folder}: {error.strerror or error}") from error


def _read_record(folder: Path) -> dict[str, str]:
    if not (folder / RECORD).is_file():
        return {}
    try:
        record = msgspec.json.decode((folder / RECORD).read_bytes(), type=dict[str, str])
    except msgspec.DecodeError as error:
        raise QsampleError(f"{folder / RECORD} is damaged: {error}. Write to a new folder.") from error
    return {name: each for name, each in record.items() if (folder / name).resolve().is_relative_to(folder.resolve())}


def _checksum(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with staged_file(path) as partial:
        partial.write_bytes(content)
