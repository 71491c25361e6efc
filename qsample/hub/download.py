"""Bring a published bundle to disk."""

import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from qsample.bundle import MANIFEST, MTP, Bundle
from qsample.errors import QsampleError, first_line
from qsample.hub.contents import contents, has_head, shared_names
from qsample.staging import staged_folder


def snapshot(repo: str, **arguments: Any) -> Path:
    """`snapshot_download`, with no progress bar unless there are bytes to download."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        downloading = False

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"leave": False})
            bars.callback(self.close)  # the client leaves them open, to be wiped over whatever is printed later

        def display(self, *args: Any, **kwargs: Any) -> Any:
            Bar.downloading |= self.unit == "B" and bool(self.total)
            return Bar.downloading and super().display(*args, **kwargs)

    with ExitStack() as bars:
        return Path(str(snapshot_download(repo, tqdm_class=Bar, **arguments)))


def is_published(repo: str, revision: str | None, **access: Any) -> bool:
    """Whether `repo` is a bundle on the Hub. Whoever opens it next reports why it cannot be reached."""
    from huggingface_hub import hf_hub_download

    with suppress(Exception):
        return bool(hf_hub_download(repo, MANIFEST, revision=revision, **access))
    return False


def download_bundle(repo: str, commit: str, target: Path, **access: Any) -> None:
    """As plain files: the Hub's own cache is made of links, which runtimes refuse to follow to external data."""
    from huggingface_hub import hf_hub_download

    def get(name: str) -> None:
        try:
            hf_hub_download(repo, name, revision=commit, local_dir=folder, **access)
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            raise QsampleError(f"cannot download {name} of {repo}: {first_line(error)}") from error

    def get_bundle(prefix: str) -> Bundle:
        get(prefix + MANIFEST)
        bundle = Bundle(folder / prefix)
        for name in shared_names(bundle):
            get(prefix + name)
        return bundle

    with staged_folder(target) as folder:
        try:
            if has_head(bundle := get_bundle("")):
                get_bundle(f"{MTP}/")
            checked = contents(bundle, {}, public=True)
        except QsampleError as error:
            raise QsampleError(str(error).replace(str(folder), repo)) from error  # the folder is about to go
        for name, content in checked.items():
            if isinstance(content, bytes):
                (folder / name).write_bytes(content)
        shutil.rmtree(folder / ".cache", ignore_errors=True)  # the client's notes
