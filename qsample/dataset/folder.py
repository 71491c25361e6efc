"""A dataset's folder: its settings, its card, and the lock that keeps a second job out."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from qsample.dataset.card import card
from qsample.dataset.resuming import FORMAT_VERSION, Settings, Stored
from qsample.errors import QsampleError, first_line
from qsample.options import Options, identity
from qsample.staging import staged_file
from qsample.store.hub.card import CARD

SETTINGS = "qsample-dataset.json"
DATA = "data"


def stored(folder: Path) -> Stored | None:
    """What a job that has begun in `folder` was begun with."""
    try:
        return _read(folder / SETTINGS) if (folder / SETTINGS).exists() else None
    except OSError as error:
        raise QsampleError(f"cannot read {folder / SETTINGS}: {error.strerror}") from error


@contextmanager
def claim(folder: Path, settings: Settings) -> Iterator[int]:
    """Make `folder` a dataset with these settings, or check that it is one, and hold it. Gives its format."""
    try:
        if not (folder / SETTINGS).exists() and any(not path.name.startswith(".") for path in folder.glob("*")):
            raise QsampleError(
                f"{folder} is not empty and is not a dataset, so it is left alone. Choose another output."
            )
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock", timeout=0):
            _settle(folder, json.loads(json.dumps(settings)))
            yield _read(folder / SETTINGS).format_version
    except Timeout:
        raise QsampleError(f"another job is writing {folder}") from None
    except OSError as error:
        raise QsampleError(f"cannot write to {folder}: {error.strerror or first_line(error)}") from error


def _settle(folder: Path, settings: Settings) -> None:
    if (folder / SETTINGS).exists():
        _check_unchanged(folder, settings)
    content = json.dumps({"format_version": FORMAT_VERSION, "settings": settings}, indent=1) + "\n"
    for name, text in ((SETTINGS, content), (CARD, card(settings, f"{DATA}/*.parquet"))):
        if not (folder / name).exists():  # the card is the user's to edit
            with staged_file(folder / name) as partial:
                partial.write_text(text, encoding="utf-8")
    (folder / DATA).mkdir(exist_ok=True)
    for leftover in [*folder.glob(".*.partial"), *(folder / DATA).glob(".*.partial")]:
        leftover.unlink()


def _check_unchanged(folder: Path, settings: Settings) -> None:
    before = identity(Options()) | _read(folder / SETTINGS).settings  # an option added since was at its default
    changes = [
        f"{name} was {_show(before.get(name))} and is now {_show(settings.get(name))}"
        for name in before | settings
        if before.get(name) != settings.get(name)
    ]
    if changes:
        raise QsampleError(f"{folder} was made with other settings: {'; '.join(changes)}")


def _show(value: Any) -> str:
    return "unset" if value is None else f"{value!r:.100}"


def _read(path: Path) -> Stored:
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise QsampleError(f"{path} has format version {content['format_version']}. Upgrade qsample to add to it.")
        return Stored(content["format_version"], dict(content["settings"]))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise QsampleError(f"{path} is damaged: {first_line(error)}") from error
