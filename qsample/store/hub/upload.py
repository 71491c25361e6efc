"""Publish a bundle in one commit, without harm to what the repo holds."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.utils import validate_repo_id

from qsample.backends.plan import PLAN
from qsample.bundle import MANIFEST, Bundle
from qsample.bundle.folder import is_inner_folder
from qsample.errors import ParameterError, QsampleError, first_line
from qsample.store.hub.card import CARD, is_bare, model_card
from qsample.store.hub.contents import contents

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write"


def check_repo(name: str) -> None:
    """The name of a model's repo or a dataset's."""
    try:
        validate_repo_id(name)
    except errors.HFValidationError as error:
        raise ParameterError(f"the repo must be named OWNER/NAME: {first_line(error)}") from error


class Repo:
    """A model repo that can take a bundle. Opening it checks as much as can be checked without writing."""

    def __init__(self, name: str, *, private: bool = False, token: str | None = None) -> None:
        check_repo(name)
        token = token or get_token()
        if not token:
            raise QsampleError(f"cannot push to {name}: you are not logged in. {_LOG_IN}.")
        self.name, self._private = name, private
        self._api = HfApi(token=token, library_name="qsample")
        with self._explained():
            user = self._api.whoami()["name"]
            self.name = name if "/" in name else f"{user}/{name}"
            with suppress(errors.RepositoryNotFoundError):
                self._inspect()

    def push(self, bundle: Bundle, added: Mapping[str, bytes] | None = None, message: str | None = None) -> str:
        """Returns the repo's address. `added` files join the bundle."""
        files = contents(bundle, added or {}, public=True)
        files.setdefault(CARD, model_card(bundle.manifest, self.name).encode())
        with self._explained():
            url = self._api.create_repo(self.name, private=self._private or None, exist_ok=True)
            parent, old = self._inspect()
            self._api.create_commit(
                self.name,
                [
                    *(CommitOperationDelete(name) for name in sorted(old - files.keys())),
                    *(CommitOperationAdd(name, content) for name, content in files.items()),
                ],
                commit_message=message or "Upload a qsample bundle",
                parent_commit=parent,  # fails if another push has come in between
            )
        return str(url)

    def _inspect(self) -> tuple[str | None, set[str]]:
        """The latest commit, and the files of the bundle that is there."""
        info = self._api.model_info(self.name)
        names = {file.rfilename for file in info.siblings or ()} - {".gitattributes"}
        if self._private and not info.private:
            raise QsampleError(f"{self.name} exists and is public. Make it private on the Hub, or choose another repo.")

        def read(name: str) -> str:
            return Path(self._api.hf_hub_download(self.name, name, revision=info.sha)).read_text("utf-8", "replace")

        if MANIFEST in names:
            foreign = {name for name in names if name == "config.json" or name.endswith(".safetensors")}
        else:
            foreign = {name for name in names if name != CARD or not is_bare(read(CARD))}
        if foreign:
            raise QsampleError(
                f"{self.name} holds something other than a bundle ({min(foreign)}), so it is left alone. "
                "Choose another repo."
            )
        listed = set(json.loads(read(MANIFEST)).get("files", ())) if MANIFEST in names else set()
        within = {name for name in names if "/" in name and is_inner_folder(name.partition("/")[0])}
        return info.sha, within | {name for name in names if name in listed or name.startswith(PLAN)}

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
