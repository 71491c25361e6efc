"""Upload a dataset's files on a thread of their own. A failure never reaches the sampling."""

import json
import sys
import threading
import time
import warnings
from collections import deque
from pathlib import Path

import msgspec

from qsample.dataset.folder import DATA, SETTINGS
from qsample.errors import QsampleError, first_line
from qsample.staging import staged_file
from qsample.store.hub.card import CARD
from qsample.store.hub.dataset import DatasetRepo, asked_to_wait

RECORD = ".uploaded"
FIRST_WAIT, LONGEST_WAIT = 2.0, 600.0  # seconds to wait after a failure. Each failure doubles the wait
LAST_TRIES = 3  # failures in a row that end the uploads once sampling is over. A rate limit does not count
FILES_PER_COMMIT = 100


class Uploads:
    def __init__(self, folder: Path, repo: str, private: bool) -> None:
        self._folder, self._repo_name, self._private = folder, repo, private
        self._repo: DatasetRepo | None = None  # None until the Hub has answered
        self._record = _read_record(folder / RECORD)
        self._done = self._record.setdefault(repo, [])
        self._waiting: deque[str] = deque()
        self._changed = threading.Event()
        self._ending = threading.Event()
        self._problem = ""
        for name in (SETTINGS, CARD):
            self.add(folder / name)
        self._thread = threading.Thread(target=self._run, name="qsample-upload", daemon=True)
        self._thread.start()

    def add(self, path: Path) -> None:
        name = path.relative_to(self._folder).as_posix()
        if name not in self._done:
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
                self._upload(list(self._waiting.copy())[:FILES_PER_COMMIT])
                wait, tries = FIRST_WAIT, LAST_TRIES
            except Exception as error:
                self._problem = first_line(error)
                warnings.warn(f"an upload failed, and will be tried again: {self._problem}", stacklevel=1)
                if (asked := asked_to_wait(error)) is not None:
                    time.sleep(min(max(asked, wait), 3600))
                elif self._ending.wait(wait):
                    tries -= 1
                    time.sleep(FIRST_WAIT if tries else 0)
                wait = min(2 * wait, LONGEST_WAIT)

    def _upload(self, names: list[str]) -> None:
        if self._repo is None:
            self._repo = self._open_repo()
        self._repo.upload(self._folder, names)
        for _ in names:
            self._done.append(self._waiting.popleft())
        with staged_file(self._folder / RECORD) as partial:
            partial.write_text(json.dumps(self._record), encoding="utf-8")

    def _open_repo(self) -> DatasetRepo:
        """Open the dataset's repo, and refuse one that holds another dataset."""
        repo = DatasetRepo(self._repo_name, private=self._private)
        same_settings = repo.holds(SETTINGS, (self._folder / SETTINGS).read_bytes())
        shards = [name for name in repo.files if name.startswith(f"{DATA}/")]
        is_ours = same_settings and all((self._folder / name).exists() for name in shards)
        if not is_ours and not repo.is_empty():
            raise QsampleError(f"{repo.name} holds another dataset")
        print(f"Uploading to {repo.name}, which is {'private' if repo.is_private else 'public'}.", file=sys.stderr)
        return repo


def _read_record(path: Path) -> dict[str, list[str]]:
    """The files that each repo has been sent. Without that record, everything is uploaded again."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, list[str]])
    except (OSError, ValueError):
        return {}
