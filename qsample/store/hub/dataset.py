"""A dataset's repo on the Hub."""

from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi, constants
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import parse_ratelimit_headers
from huggingface_hub.utils.sha import git_hash

from qsample.errors import QsampleError
from qsample.store.hub.card import CARD, is_bare


class DatasetRepo:
    """A dataset's repo, which is created if need be. The client's errors pass through, so that a caller can retry."""

    def __init__(self, name: str, *, private: bool) -> None:
        self._api = HfApi(constants.ENDPOINT, library_name="qsample")
        url = self._api.create_repo(name, repo_type="dataset", private=private, exist_ok=True)
        self.name = url.repo_id
        self.is_private = bool(self._api.dataset_info(self.name).private)
        if private and not self.is_private:
            raise QsampleError(f"{self.name} exists and is public. To publish there, give --public")
        tree = self._api.list_repo_tree(self.name, repo_type="dataset", recursive=True)
        self._hashes = {item.path: item.blob_id for item in tree if isinstance(item, RepoFile)}
        self.files = self._hashes.keys() - {".gitattributes"}  # the repo's files when it was opened

    def is_empty(self) -> bool:
        """Whether the repo holds nothing but a bare card, at most."""
        if self.files != {CARD}:
            return not self.files
        card = Path(self._api.hf_hub_download(self.name, CARD, repo_type="dataset"))
        return is_bare(card.read_text("utf-8", "replace"))

    def holds(self, name: str, content: bytes) -> bool:
        """Whether the repo has this file with this content. It must be a small file, which git itself stores."""
        return self._hashes.get(name) == git_hash(content)

    def upload(self, folder: Path, names: list[str]) -> None:
        """Upload these files of `folder` in one commit."""
        additions = [CommitOperationAdd(name, folder / name) for name in names]
        self._api.create_commit(self.name, additions, commit_message=f"Add {len(names)} files", repo_type="dataset")


def asked_to_wait(error: Exception) -> float | None:
    """The seconds that the Hub's rate limit asks us to wait, 0 if it did not say, or None for any other error."""
    response = getattr(error, "response", None)
    if response is None or response.status_code != 429:
        return None
    limit, after = parse_ratelimit_headers(response.headers), response.headers.get("Retry-After", "")
    return int(after) if after.isdecimal() else limit.reset_in_seconds if limit else 0
