"""Check and replace a bundle's output folder, without harming the user's files there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qsample.bundle import MANIFEST
from qsample.errors import QsampleError
from qsample.staging import staged_folder
from qsample.store.replacing import keep_the_rest, replaceable_in


def check_destination(output: Path) -> set[str]:
    """Refuse an `output` that cannot take a bundle, or return the files to be replaced. Call it before long work."""
    if os.path.exists(output) and not output.is_dir():
        raise QsampleError(f"{output} is a file; the output must be a folder")
    if os.path.isdir(output) and any(output.iterdir()) and not (output / MANIFEST).is_file():
        raise QsampleError(f"{output} is not empty and is not a bundle, so it is left alone. Choose another output.")
    if output.resolve() in (Path.cwd(), *Path.cwd().parents):
        raise QsampleError(f"the output folder is replaced whole, so it cannot be the current folder: {output}")
    return replaceable_in(output)


@contextmanager
def new_bundle(output: Path) -> Iterator[Path]:
    """A folder to fill, which then replaces the bundle at `output`. Files that the user put there are kept."""
    with staged_folder(output) as folder:
        yield folder
        keep_the_rest(output, folder, check_destination(output))
