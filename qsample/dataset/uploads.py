"""Upload a dataset's files one by one, on a thread of their own. A failure never reaches the sampling."""

import json
import threading
import time
import warnings
from collections import deque
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi, constants
from huggingface_hub.errors import HFValidationError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import validate_repo_id
from huggingface_hub.utils.sha import git_hash

from qsample.dataset.folder import CARD, DATA, SETTINGS
from qsample.errors import QsampleError, first_line
from qsample.staging import staged_file

RECORD = ".uploaded"
FIRST_WAIT, LONGEST_WAIT = 2.0, 600.0  # seconds after a failure, doubling
BARE_CARD = 100  # bytes: the Hub's own form starts a repo with a card that states a licence and no more
LAST_TRIES = 3  # in a row, once sampling has ended


def check_repo(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise QsampleError(f"--push-to-hub: {error}") from error


class Uploads:
    def __init__(self, folder: Path, repo: str, private: bool) -> None:
        self._folder, self._repo, self._private = folder, repo, private
        self._api = HfApi(constants.ENDPOINT, library_name="qsample")
        self._record: dict[str, list[str]] = {}
        with suppress(OSError, ValueError, TypeError):  # without it, everything is uploaded again
            self._record = {
                name: list(files) for name, files in dict(json.loads((folder / RECORD).read_bytes())).items()
            }
        self._done = self._record.setdefault(repo, [])
        self._waiting: deque[str] = deque()
        self._changed, self._ending, self._ready, self._problem = threading.Event(), threading.Event(), False, ""
        for name in (SETTINGS, CARD):
            self.add(folder / name)
        self._thread = threading.Thread(target=self._run, name="qsample-upload", daemon=True)
        self._thread.start()

    def add(self, path: Path) -> None:
        if (name := path.relative_to(self._folder).as_posix()) not in self._done:
            self._waiting.append(name)
            self._changed.set()

    def finish(self) -> None:
        self._ending.set()
        self._changed.set()
        self._thread.join()
        if self._waiting:
            raise QsampleError(
                f"the dataset is whole in {self._folder}, but {len(self._waiting)} files are not on the Hub "
                f"({self._problem}). Run the same command again to upload them."
            )

    def _run(self) -> None:
        wait, tries = FIRST_WAIT, LAST_TRIES
        while tries and (not self._ending.is_set() or self._waiting):
            if not self._waiting:
                self._changed.wait()
                self._changed.clear()
                continue
            try:
                self._upload(self._waiting[0])
                self._waiting.popleft()
                wait, tries = FIRST_WAIT, LAST_TRIES
            except Exception as error:
                self._problem = first_line(error)
                warnings.warn(f"an upload failed, and will be tried again: {self._problem}", stacklevel=1)
                if self._ending.wait(wait):
                    tries -= 1
                    time.sleep(FIRST_WAIT if tries else 0)
                wait = min(2 * wait, LONGEST_WAIT)

    def _upload(self, name: str) -> None:
        if not self._ready:
            self._repo = self._api.create_repo(
                self._repo, repo_type="dataset", private=self._private or None, exist_ok=True
            ).repo_id
            self._check_remote()
            self._ready = True
        self._api.upload_file(
            path_or_fileobj=self._folder / name, path_in_repo=name, repo_id=self._repo, repo_type="dataset"
        )
        self._done.append(name)
        with staged_file(self._folder / RECORD) as partial:
            partial.write_text(json.dumps(self._record), encoding="utf-8")

    def _check_remote(self) -> None:
        """Never write over, or in among, another dataset."""
        if self._private and not self._api.dataset_info(self._repo).private:
            raise QsampleError(f"{self._repo} exists and is public")
        tree = self._api.list_repo_tree(self._repo, repo_type="dataset", recursive=True)
        found = {item.path: item for item in tree if isinstance(item, RepoFile) and item.path != ".gitattributes"}
        if SETTINGS in found:
            same = found[SETTINGS].blob_id == git_hash((self._folder / SETTINGS).read_bytes())
            ours = same and all((self._folder / name).exists() for name in found if name.startswith(f"{DATA}/"))
        else:
            ours = all(name == CARD and item.size < BARE_CARD for name, item in found.items())
        if not ours:
            raise QsampleError(f"{self._repo} holds another dataset")
