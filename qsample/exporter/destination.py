"""Where a bundle goes, without harm to what is there."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qsample.backends.plan import PLAN_RECORD, PLANS, RUNTIME_CACHE
from qsample.bundle import MANIFEST, QNN_CONTEXT, Bundle
from qsample.bundle.folder import is_inner_folder
from qsample.errors import QsampleError
from qsample.staging import staged_folder


def check_destination(output: Path) -> None:
    if os.path.exists(output) and not output.is_dir():
        raise QsampleError(f"{output} is a file; the output must be a folder")
    if os.path.isdir(output) and any(output.iterdir()) and not (output / MANIFEST).is_file():
        raise QsampleError(f"{output} is not empty and is not a bundle, so it is left alone. Choose another output.")
    if output.resolve() in (Path.cwd(), *Path.cwd().parents):
        raise QsampleError(f"the output folder is replaced whole, so it cannot be the current folder: {output}")


@contextmanager
def new_bundle(output: Path) -> Iterator[Path]:
    """A folder to fill, which then replaces the bundle at `output`. Files that the user put there are kept."""
    check_destination(output)
    with staged_folder(output) as folder:
        yield folder
        if not output.is_dir():
            return
        ours = {path.name for path in folder.iterdir()} | {*PLANS.values(), PLAN_RECORD, RUNTIME_CACHE, QNN_CONTEXT}
        ours |= {path.parent.name for path in output.glob(f"*/{MANIFEST}") if is_inner_folder(path.parent.name)}
        with suppress(QsampleError):
            ours |= set(Bundle(output).manifest.files)
        for path in output.iterdir():
            if path.name not in ours:
                if path.is_dir() and not path.is_symlink():
                    shutil.copytree(path, folder / path.name, symlinks=True)
                else:
                    shutil.copy2(path, folder / path.name, follow_symlinks=False)
