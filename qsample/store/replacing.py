"""Decide which files an export or a push may replace: only those that a manifest lists, if they are unchanged."""

import filecmp
import os
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from qsample.backends.tensorrt.plan import PLAN_RECORD, PLANS, RUNTIME_CACHE
from qsample.bundle import MANIFEST, QNN_CONTEXT, Bundle
from qsample.bundle.folder import difference, inner_folders
from qsample.bundle.reading import GENERATION, NewerFormat, read_edited_manifest
from qsample.errors import QsampleError, first_line

_COMPILED = (
    *PLANS.values(),
    PLAN_RECORD,
    RUNTIME_CACHE,
    QNN_CONTEXT,
)  # compiled from the graphs, so replaced with them


def replaceable(
    where: object, names: Collection[str], fetch: Callable[[str], Path], *, prefix: str = "", read_graphs: bool = True
) -> set[str]:
    """Which of `names` belong to the bundle whose files begin with `prefix`. Refused if the user changed one.

    `fetch` gives a named file's place on disk. Without `read_graphs`, graphs and weights are taken to be unchanged.
    """
    own = prefix + MANIFEST
    if own not in names:
        return set()
    try:
        manifest, edited = read_edited_manifest(fetch(own).read_bytes())
    except NewerFormat:
        raise QsampleError(f"{where} holds a bundle of a newer qsample, so it is left alone") from None
    except (ValueError, RecursionError) as error:
        raise QsampleError(
            f"{where} holds something other than a bundle, so it is left alone: its {own} is no manifest of "
            f"qsample's ({first_line(error)}). Write somewhere else."
        ) from error
    if GENERATION in edited:
        raise would_lose(where, own)
    unread = set() if read_graphs else {name for files in manifest.graphs.values() for name in files}
    listed = {name: file for name, file in manifest.files.items() if prefix + name in names}
    for name in sorted(listed.keys() - unread):
        if difference(fetch(prefix + name), listed[name]):
            raise would_lose(where, prefix + name)
    ours = {own, *(prefix + name for name in listed)}
    ours |= {name for name in names if name.startswith(prefix) and name[len(prefix) :].split("/")[0] in _COMPILED}
    for inner in inner_folders(manifest):
        ours |= replaceable(where, names, fetch, prefix=f"{prefix}{inner}/", read_graphs=read_graphs)
    return ours


def compiled(bundle: Bundle) -> dict[str, Path]:
    """The files that `qsample compile` added, which no manifest lists, by their path within the bundle."""
    places = [bundle.path, *(bundle.path / inner for inner in bundle.inner_folders)]
    paths = [path for place in places for name in _COMPILED for path in (place / name, *(place / name).glob("*"))]
    return {path.relative_to(bundle.path).as_posix(): path for path in paths if path.is_file()}


def would_lose(where: object, name: str) -> QsampleError:
    return QsampleError(
        f"{name} in {where} is not as qsample wrote it, and writing there would lose it. "
        "Move or delete it, or write somewhere else."
    )


def replaceable_in(folder: Path, prefix: str = "") -> set[str]:
    """The files in `folder` that belong to its bundle, as `replaceable` finds them."""
    try:
        return replaceable(folder, set(_names(folder)), folder.joinpath, prefix=prefix)
    except OSError as error:
        raise QsampleError(f"cannot read {error.filename or folder}: {error.strerror}") from error


def keep_the_rest(old: Path, new: Path, ours: Collection[str]) -> None:
    """Copy into `new` all that `old` holds but `ours`. Refused if `new` has another file by one of those names."""
    for name in sorted(set(_names(old)) - set(ours)):
        theirs, place = old / name, new / name
        if os.path.lexists(place) and not (place.is_file() and theirs.is_file() and filecmp.cmp(theirs, place, False)):
            raise would_lose(old, name)
        place.parent.mkdir(parents=True, exist_ok=True)
        place.unlink(missing_ok=True)
        if theirs.is_dir() and not theirs.is_symlink():
            place.mkdir()
        else:
            shutil.copy2(theirs, place, follow_symlinks=False)
    if old.exists():
        shutil.copymode(old, new)  # a folder that was closed to others stays closed


def _names(folder: Path) -> list[str]:
    """The relative path of every file, link and empty folder within `folder`. A link is not followed."""
    if not folder.is_dir():
        return []
    names = []
    for path in folder.iterdir():
        within = [] if path.is_symlink() else _names(path)
        names += [f"{path.name}/{name}" for name in within] or [path.name]
    return names
