"""Write under a temporary name, then rename: a reader sees the old thing or the new one, never half of either."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from qsample.errors import QsampleError


@contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        yield partial
        _flush(partial)
        partial.replace(target)
    except OSError as error:
        raise QsampleError(f"cannot write {target}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yields an empty folder that replaces `target` if the block succeeds. A killed run's leftovers are cleared."""
    target = target.resolve()
    partial, previous, lock = (target.with_name(f".{target.name}.{end}") for end in ("partial", "previous", "lock"))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=0):
            try:
                _clean_up(target, partial, previous)
                partial.mkdir()
                yield partial
                for file in partial.rglob("*"):
                    _flush(file)
                if target.exists():
                    target.rename(previous)
                partial.rename(target)
            finally:
                _clean_up(target, partial, previous)
                if os.name == "posix":  # Windows removes it on release
                    lock.unlink(missing_ok=True)
    except Timeout:
        raise QsampleError(f"another process is writing {target}") from None
    except OSError as error:
        raise QsampleError(f"cannot write {target}: {error.strerror or error}") from error


def _clean_up(target: Path, partial: Path, previous: Path) -> None:
    if previous.exists() and not target.exists():
        previous.rename(target)
    for leftover in (partial, previous):
        shutil.rmtree(leftover, ignore_errors=True)


def _flush(path: Path) -> None:
    if path.is_file() and not path.is_symlink():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
