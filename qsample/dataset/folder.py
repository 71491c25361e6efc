"""A dataset's folder: its settings, its card, and the lock that keeps a second job out."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from qsample.bundle.earlier_formats import RETIRED_DEFAULTS
from qsample.dataset.card import card
from qsample.errors import QsampleError, first_line
from qsample.options import Options, identity
from qsample.staging import staged_file
from qsample.store.hub.card import CARD

FORMAT_VERSION = 3
SETTINGS = "qsample-dataset.json"
DATA = "data"
UNRECORDED_CACHE = "float32"  # the `kv_cache` of a dataset whose settings name none
Settings = dict[str, Any]


class Stored(msgspec.Struct):
    """The content of a dataset's settings file."""

    format_version: int
    settings: Settings


def stored(folder: Path) -> Stored:
    """The format and settings that the dataset in `folder` was begun with. A new dataset has no settings yet."""
    path = folder / SETTINGS
    try:
        content = msgspec.convert(json.loads(path.read_bytes()), dict)
        if content.get("format_version", 0) > FORMAT_VERSION:
            raise QsampleError(f"{path} has format version {content['format_version']}. Upgrade qsample to add to it.")
        return msgspec.convert(content, Stored)
    except (FileNotFoundError, NotADirectoryError):
        return Stored(FORMAT_VERSION, {})
    except OSError as error:
        raise QsampleError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise QsampleError(f"{path} is damaged: {first_line(error)}") from error


@contextmanager
def claim(folder: Path, settings: Settings) -> Iterator[int]:
    """Make `folder` a dataset with these settings, or check that it is one, and lock it. Yields its format."""
    try:
        if not (folder / SETTINGS).exists() and any(not path.name.startswith(".") for path in folder.glob("*")):
            raise QsampleError(
                f"{folder} is not empty and is not a dataset, so it is left alone. Choose another output."
            )
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock", timeout=0):
            _prepare(folder, json.loads(json.dumps(settings)))
            yield stored(folder).format_version
    except Timeout:
        raise QsampleError(f"another job is writing {folder}") from None
    except OSError as error:
        raise QsampleError(f"cannot write to {folder}: {error.strerror or first_line(error)}") from error


def _prepare(folder: Path, settings: Settings) -> None:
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
    # For an option that one of the two does not record.
    defaults = identity(Options()) | RETIRED_DEFAULTS | {"kv_cache": UNRECORDED_CACHE}
    before, now = defaults | stored(folder).settings, defaults | settings
    changes = [
        f"{name} was {_show(before.get(name))} and is now {_show(now.get(name))}"
        for name in before | now
        if before.get(name) != now.get(name)
    ]
    if changes:
        raise QsampleError(f"{folder} was made with other settings: {'; '.join(changes)}")


def _show(value: Any) -> str:
    return "unset" if value is None else f"{value!r:.100}"
