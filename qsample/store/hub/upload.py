"""Publish a bundle in one commit, without harm to what the repo holds."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.utils import validate_repo_id

from qsample.bundle import MANIFEST, Bundle
from qsample.bundle.reading import read_edited_manifest
from qsample.errors import ParameterError, QsampleError, first_line
from qsample.store.hub.card import CARD, is_bare, model_card
from qsample.store.hub.contents import contents
from qsample.store.replacing import replaceable, would_lose

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write"


def check_repo(name: str) -> None:
    """Refuse a name that no model or dataset on the Hub can have."""
    try:
        validate_repo_id(name)
    except errors.HFValidationError as error:
        raise ParameterError(f"the repo must be named OWNER/NAME: {first_line(error)}") from error


class _RepoState(NamedTuple):
    """What a repo holds at its latest commit."""

    commit: str | None
    is_private: bool
    ours: set[str]  # the files that a push replaces
    theirs: set[str]


class Repo:
    """A model repo that can take a bundle. Opening it checks as much as can be checked without writing."""

    def __init__(self, name: str, *, public: bool = False, token: str | None = None) -> None:
        check_repo(name)
        token = token or get_token()
        if not token:
            raise QsampleError(f"cannot push to {name}: you are not logged in. {_LOG_IN}.")
        self.name, self._public = name, public
        self._api = HfApi(token=token, library_name="qsample")
        with self._explained():
            user = self._api.whoami()["name"]
            self.name = name if "/" in name else f"{user}/{name}"
            with suppress(errors.RepositoryNotFoundError):
                self._inspect()

    def push(self, bundle: Bundle, added: Mapping[str, bytes] | None = None, message: str | None = None) -> str:
        """Upload the bundle, with the `added` files, and return the repo's address."""
        files = contents(bundle, added or {})
        with self._explained():
            url = self._api.create_repo(self.name, private=not self._public, exist_ok=True)
            held = self._inspect()
            if CARD not in held.theirs:
                files.setdefault(CARD, model_card(bundle.manifest, self.name).encode())
            if clashes := held.theirs & files.keys():
                raise would_lose(self.name, min(clashes))
            self._api.create_commit(
                self.name,
                [
                    *(CommitOperationDelete(name) for name in sorted(held.ours - files.keys())),
                    *(CommitOperationAdd(name, content) for name, content in files.items()),
                ],
                commit_message=message or "Upload a qsample bundle",
                parent_commit=held.commit,  # fails if another push has come in between
            )
        kept = " Its card was edited, so it is kept as it is." if CARD in held.theirs else ""
        print(f"Pushed to {self.name}, which is {'private' if held.is_private else 'public'}.{kept}", file=sys.stderr)
        return str(url)

    def _inspect(self) -> _RepoState:
        info = self._api.model_info(self.name)
        names = {file.rfilename for file in info.siblings or ()} - {".gitattributes"}
        if not (info.private or self._public):
            raise QsampleError(
                f"{self.name} exists and is public. To publish there, give --public (in Python, private=False). "
                "Or make it private on the Hub, or choose another repo."
            )

        def fetch(name: str) -> Path:
            return Path(self._api.hf_hub_download(self.name, name, revision=info.sha))

        card = fetch(CARD).read_text("utf-8", "replace") if CARD in names else ""
        if MANIFEST in names:
            foreign = {name for name in names if name == "config.json" or name.endswith(".safetensors")}
        else:
            foreign = {name for name in names if name != CARD or not is_bare(card)}
        if foreign:
            raise QsampleError(
                f"{self.name} holds something other than a bundle ({min(foreign)}), so it is left alone. "
                "Choose another repo."
            )
        ours = replaceable(self.name, names, fetch, read_graphs=False)  # reading them would download gigabytes
        if is_bare(card) or card == model_card(read_edited_manifest(fetch(MANIFEST).read_bytes())[0], self.name):
            ours |= {CARD} & names
        return _RepoState(info.sha, bool(info.private), ours, names - ours)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except QsampleError:
            raise
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            status = getattr(getattr(error, "response", None), "status_code", None)
            reasons: dict[int | None, str] = {
                401: f"the Hub does not accept your token. {_LOG_IN}.",
                403: f"you do not have permission. {_LOG_IN} to it.",
                412: "it changed during the upload. Push again.",
            }
            said = " ".join(str(error).split())[:300] or type(error).__name__
            if isinstance(error, ConnectionError) or type(error).__module__.startswith("httpx"):
                said = f"the Hub cannot be reached ({said})"
            raise QsampleError(f"cannot push to {self.name}: {reasons.get(status, said)}") from error
