"""From whatever `--model` names to a bundle, exporting it into the user's cache on first use."""

import hashlib
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs
from filelock import FileLock

from qsample import __version__
from qsample.bundle import MANIFEST, Bundle, is_bundle
from qsample.errors import ParameterError, QsampleError

if TYPE_CHECKING:
    from qsample.exporter.checkpoint import Checkpoint


def locate(model: str | os.PathLike[str], **options: Any) -> Bundle:
    """`options` are for the export, if `model` is not a bundle already."""
    if not isinstance(model, str | os.PathLike):
        raise ParameterError(f"model must be a name or a path, got {model!r:.60}")
    return Bundle(model if is_bundle(model) else cached_export(model, **options))


def cached_export(model: str | os.PathLike[str], **options: Any) -> Path:
    from qsample.exporter.checkpoint import find
    from qsample.exporter.pipeline import export

    checkpoint = find(model)
    folder = cache_entry(checkpoint, sorted(options.items()))
    if not os.path.isfile(folder / MANIFEST):
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_name(f".{folder.name}.filling")):  # a second process waits, then finds it done
                if not (folder / MANIFEST).is_file():
                    print(f"Exporting {checkpoint.name} once, into {folder}", file=sys.stderr)
                    export(model, folder, revision=checkpoint.revision, progress=True, **options)
        except OSError as error:
            raise QsampleError(f"cannot write to {folder.parent}: {error.strerror}. Set QSAMPLE_CACHE.") from error
    return folder


def cache_entry(checkpoint: "Checkpoint", options: object) -> Path:
    # A folder has no revision, so its files' sizes and times stand in for one.
    version = checkpoint.revision or [
        (path.name, path.stat().st_size, path.stat().st_mtime_ns)
        for path in sorted(checkpoint.folder.iterdir())
        if path.is_file()
    ]
    key = hashlib.sha256(repr((checkpoint.name, version, checkpoint.recipe, options, __version__)).encode())
    cache = Path(os.environ.get("QSAMPLE_CACHE") or platformdirs.user_cache_dir("qsample")).expanduser()
    return cache / f"{re.sub(r'[^A-Za-z0-9._-]', '_', Path(checkpoint.name).name)}-{key.hexdigest()[:16]}"
