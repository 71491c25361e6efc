"""From whatever `--model` names to a bundle, which is exported or downloaded into the user's cache on first use."""

import hashlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import platformdirs
from filelock import FileLock

from qsample import __version__
from qsample.bundle import MANIFEST, Bundle, checksum, is_bundle
from qsample.errors import ParameterError, QsampleError
from qsample.hub.download import download_bundle

if TYPE_CHECKING:
    from qsample.exporter.checkpoint import Checkpoint


class Located(NamedTuple):
    bundle: Bundle
    checkpoint: "Checkpoint | None"  # None if the model was a bundle already


def locate(model: str | os.PathLike[str], **options: Any) -> Bundle:
    """`options` are for the export, if `model` is not a bundle already."""
    return locate_with_source(model, options).bundle


def locate_with_source(model: str | os.PathLike[str], options: dict[str, Any], **access: Any) -> Located:
    """`access` is the Hub client's `token` and `local_files_only`."""
    if not isinstance(model, str | os.PathLike):
        raise ParameterError(f"model must be a name or a path, got {model!r:.60}")
    if is_bundle(model):
        return Located(Bundle(model), None)

    from qsample.exporter import recipe as recipes
    from qsample.exporter.checkpoint import fetch, identify

    options = dict(options)
    recipe = recipes.read(Path(options["recipe"])) if options.get("recipe") else None
    fetched = fetch(model, revision=options.pop("revision", None), recipe=recipe, **access)
    if fetched.revision and (fetched.folder / MANIFEST).is_file():
        name, commit = fetched.name, fetched.revision
        folder = _entry(name, ("published", name, commit))
        _fill(folder, f"Downloading {name}", lambda: download_bundle(name, commit, folder, **access))
        return Located(Bundle(folder), None)
    checkpoint = identify(fetched)
    return Located(Bundle(_export_once(model, checkpoint, options)), checkpoint)


def cached_export(model: str | os.PathLike[str], **options: Any) -> Path:
    return locate(model, **options).path


def cache_entry(checkpoint: "Checkpoint", options: object) -> Path:
    # A folder has no revision, so its files' sizes and times stand in for one.
    version = checkpoint.revision or [
        (path.name, path.stat().st_size, path.stat().st_mtime_ns)
        for path in sorted(checkpoint.folder.iterdir())
        if path.is_file()
    ]
    return _entry(checkpoint.name, (checkpoint.name, version, checkpoint.recipe, options, __version__))


def _export_once(model: str | os.PathLike[str], checkpoint: "Checkpoint", options: dict[str, Any]) -> Path:
    from qsample.exporter.pipeline import export

    # Spelling out a default changes nothing, and a file counts by what it holds. The recipe is in the checkpoint.
    defaults = dict(export.__kwdefaults__ or {}, dtype=checkpoint.recipe.dtype or "float32")
    key = {name: value for name, value in options.items() if value not in (None, defaults.get(name))}
    key.pop("recipe", None)
    if key.get("calibration") not in (None, "self", "none") and os.path.isfile(key["calibration"]):
        key["calibration"] = checksum(Path(key["calibration"]))
    folder = cache_entry(checkpoint, sorted(key.items()))
    _fill(
        folder,
        f"Exporting {checkpoint.name}",
        lambda: export(model, folder, revision=checkpoint.revision, progress=True, **options),
    )
    return folder


def _entry(name: str, identity: object) -> Path:
    key = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("QSAMPLE_CACHE") or platformdirs.user_cache_dir("qsample")).expanduser()
    return cache / f"{re.sub(r'[^A-Za-z0-9._-]', '_', Path(name).name)}-{key}"


def _fill(folder: Path, doing: str, make: Callable[[], object]) -> None:
    """`make` must create `folder` whole, by a rename."""
    if os.path.isfile(folder / MANIFEST):
        return
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.filling")):  # a second process waits, then finds it done
            if not (folder / MANIFEST).is_file():
                print(f"{doing} once, into {folder}", file=sys.stderr)
                make()
    except OSError as error:
        raise QsampleError(f"cannot write to {folder.parent}: {error.strerror}. Set QSAMPLE_CACHE.") from error
