"""Find the checkpoint that a bundle came from. A folder's path is private, so only this machine has a note of it."""

import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from qsample.bundle import Source
from qsample.errors import QsampleError
from qsample.staging import staged_file
from qsample.store.checkpoint import Checkpoint, find
from qsample.store.hub.contents import short_name
from qsample.user_cache import key_of

_IN_MEMORY = "memory"  # the folder key of a model that had no folder


def source_of(checkpoint: Checkpoint, license: str | None) -> Source:
    if checkpoint.in_memory:
        return Source(checkpoint.name, None, checkpoint.model_type, license, _IN_MEMORY)
    base = source_of(checkpoint.base, license) if checkpoint.base else None
    if checkpoint.revision is not None:
        return Source(checkpoint.name, checkpoint.revision, checkpoint.model_type, license, base=base)
    return Source(short_name(checkpoint.name), None, checkpoint.model_type, license, _folder_key(checkpoint), base)


def remember(checkpoint: Checkpoint) -> None:
    """Note where a checkpoint's folder is. Only `verify` and its like need that, so an export goes on without."""
    if checkpoint.base:
        remember(checkpoint.base)
    if checkpoint.revision is None and not checkpoint.in_memory:
        note = _note(_folder_key(checkpoint))
        with suppress(OSError, QsampleError):
            note.parent.mkdir(parents=True, exist_ok=True)
            with staged_file(note) as partial:
                partial.write_bytes(os.fsencode(checkpoint.name))


def find_source(source: Source | None) -> Checkpoint:
    try:
        if source is None:
            raise QsampleError("the bundle names none")
        return _find(source)
    except QsampleError as error:
        raise error.at("this needs the checkpoint that the bundle was exported from") from error


def _find(source: Source) -> Checkpoint:
    base = _find(source.base) if source.base else None
    if source.folder_key is None:
        return find(source.model, revision=source.revision, base=base)
    if source.folder_key == _IN_MEMORY:
        raise QsampleError(
            "that was a model in memory. Save it with save_pretrained, "
            "then give the folder to `qsample verify` as --source, or export the folder."
        )
    if not os.path.isfile(note := _note(source.folder_key)):
        raise QsampleError(
            f"this machine has no note of where the folder {source.model} is. "
            "Give it to `qsample verify` as --source, or export it again on this machine."
        )
    return find(os.fsdecode(note.read_bytes()), base=base)


def _folder_key(checkpoint: Checkpoint) -> str:
    """A hash of the folder's path, salted with the weights' times so that nobody can check a guess of the path."""
    weights = sorted(path for folder in checkpoint.folders for path in folder.glob("*.safetensors"))
    weights += checkpoint.gguf.paths if checkpoint.gguf else ()
    return key_of((checkpoint.name, [path.stat().st_mtime_ns for path in weights]))


def _note(folder_key: str) -> Path:
    """The file that notes a folder's path. It outlives the cache, and its key is hashed since it may be anyone's."""
    return platformdirs.user_state_path("qsample") / f"source-{key_of(folder_key)}"
