"""The user's cache of bundles: how each entry is filled only once."""

import sys
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from qsample.bundle import Bundle
from qsample.bundle.folder import DAMAGED
from qsample.errors import QsampleError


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
