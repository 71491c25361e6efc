"""Bring a checkpoint or a published bundle to disk. The client is slow to import, so each function does that."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import MappingProxyType
from typing import Any

from qsample.bundle import MANIFEST, Bundle
from qsample.errors import QsampleError, first_line, needing_the_full_install
from qsample.staging import staged_folder
from qsample.store.hub.contents import contents, shared_names
from qsample.store.recipe import aliases

_access: ContextVar[Mapping[str, Any]] = ContextVar("access", default=MappingProxyType({}))


@contextmanager
def hub_access(access: Mapping[str, Any]) -> Iterator[None]:
    """Pass `token` and `local_files_only` to every download inside the block, including a base's or a drafter's."""
    before = _access.set(access)
    try:
        yield
    finally:
        _access.reset(before)


def download_checkpoint(repo: str, revision: str | None, wanted: list[str], skipped: list[str]) -> Path:
    """The folder in the Hub's own cache that has the files matching `wanted` and not `skipped`."""
    if repo.count("/") > 1 or repo.startswith((".", "/", "~")):
        raise QsampleError(_unknown(repo))
    with needing_the_full_install(f"{repo} is not a folder here, and downloading it"):
        import huggingface_hub  # noqa: F401
    try:
        return _snapshot(repo, revision=revision, allow_patterns=wanted, ignore_patterns=skipped, **_access.get())
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise QsampleError(_explain(error, repo, revision)) from error


def list_files(repo: str, revision: str | None) -> list[str]:
    """The paths of a repository's files. If the Hub is not to be reached, they are those that were downloaded."""
    with needing_the_full_install(f"{repo} is not a folder here, and downloading it"):
        from huggingface_hub import list_repo_files

    if not _access.get().get("local_files_only"):
        with suppress(Exception):  # the download below says why
            return list_repo_files(repo, revision=revision, token=_access.get().get("token"))
    folder = download_checkpoint(repo, revision, ["README.md"], [])
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


def _unknown(repo: str) -> str:
    return (
        f"unknown model {repo!r}: it is not a folder, a model on the Hugging Face Hub that you can read, "
        f"or one of these aliases: {', '.join(aliases())}"
    )


def _explain(error: Exception, repo: str, revision: str | None) -> str:
    from huggingface_hub import errors

    chain = [error, error.__cause__]
    responses = [getattr(link, "response", None) for link in chain]
    is_gated = any(isinstance(link, errors.GatedRepoError) for link in chain)
    is_forbidden = any(getattr(response, "status_code", None) == 403 for response in responses)
    has_alias = any(recipe.hub_id == repo for recipe in aliases().values())
    steps = (
        f"  1. Accept its terms at https://huggingface.co/{repo}\n"
        "  2. Run `hf auth login`, or set HF_TOKEN, with a token that may read gated models\n"
        "  3. Run this command again\n"
        "`--model smollm2` needs no login."
    )
    if is_gated or (is_forbidden and has_alias):
        return f"{repo} is gated. To gain access:\n{steps}"
    if is_forbidden:
        return f"{_unknown(repo)}. If it is gated, gain access first:\n{steps}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r}"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return _unknown(repo)
    return f"cannot download {repo}, and it is not a folder here: {first_line(error)}"


def _snapshot(repo: str, **arguments: Any) -> Path:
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


def is_published(repo: str, revision: str | None) -> bool:
    """Whether `repo` is a bundle on the Hub. Whoever opens it next reports why it cannot be reached."""
    from huggingface_hub import hf_hub_download

    with suppress(Exception):
        return bool(hf_hub_download(repo, MANIFEST, revision=revision, **_access.get()))
    return False


def download_bundle(repo: str, commit: str, target: Path) -> None:
    """Download a bundle as plain files. The Hub's cache is made of links, which runtimes refuse as external data."""
    from huggingface_hub import hf_hub_download

    def get(name: str) -> None:
        try:
            hf_hub_download(repo, name, revision=commit, local_dir=folder, **_access.get())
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
            bundle = get_bundle("")
            for inner in bundle.inner_folders:
                get_bundle(f"{inner}/")
            checked = contents(bundle, {})
        except QsampleError as error:
            raise QsampleError(str(error).replace(str(folder), repo)) from error  # that folder is temporary
        for name, content in checked.items():
            if isinstance(content, bytes):
                (folder / name).write_bytes(content)
        shutil.rmtree(folder / ".cache", ignore_errors=True)  # the client's notes
