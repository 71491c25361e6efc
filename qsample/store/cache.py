"""The user's cache of bundles: where each entry lies, and how it is filled only once."""

import hashlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock

from qsample.bundle import Bundle
from qsample.bundle.folder import DAMAGED
from qsample.errors import QsampleError


def entry(name: str, identity: object) -> Path:
    cache = Path(os.environ.get("QSAMPLE_CACHE") or platformdirs.user_cache_dir("qsample")).expanduser()
    return cache / f"{re.sub(r'[^A-Za-z0-9._-]', '_', Path(name).name)}-{key_of(identity)}"


def key_of(identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def filled(folder: Path, doing: str, make: Callable[[], object]) -> Bundle:
    """The bundle in an entry. If that is missing or damaged, `make` must put a whole one there, by a rename."""
    if bundle := _intact(folder):
        return bundle
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.filling")):  # a second process waits, then finds it done
            if bundle := _intact(folder):
                return bundle
            why = "again, since the cached copy is damaged" if folder.exists() else "once"
            print(f"{doing} {why}, into {folder}", file=sys.stderr)
            make()
    except OSError as error:
        raise QsampleError(f"cannot write to {folder.parent}: {error.strerror}. Set QSAMPLE_CACHE.") from error
    return Bundle(folder)


def _intact(folder: Path) -> Bundle | None:
    try:
        bundle = Bundle(folder)
        bundle.check_files()
    except QsampleError as error:
        if error.code != DAMAGED:
            raise
        return None
    return bundle
