"""Find a checkpoint, by alias, hub id or folder, and bring it to disk. Nothing here imports torch."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from qsample.bundle import MANIFEST
from qsample.errors import QsampleError, first_line, needing_the_full_install
from qsample.exporter import recipe as recipes
from qsample.exporter.recipe import Recipe
from qsample.hub.download import snapshot

LICENSES = ("LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*")
_WANTED = ["*.json", "*.safetensors", "*.jinja", "*.model", "merges.txt", "vocab.txt", "README.md", *LICENSES]


@dataclass(frozen=True)
class Checkpoint:
    name: str  # the hub id or the absolute path
    revision: str | None
    folder: Path
    model_type: str
    recipe: Recipe

    def read_json(self, name: str) -> dict[str, Any]:
        """One of the checkpoint's files, or {} if it has none."""
        return _read_json(self.folder / name)


class Fetched(NamedTuple):
    """What a name leads to: a checkpoint, or the small files of a published bundle."""

    name: str
    revision: str | None
    folder: Path
    recipe: Recipe


def find(model: str | os.PathLike[str], *, revision: str | None = None, recipe: Recipe | None = None) -> Checkpoint:
    return identify(fetch(model, revision=revision, recipe=recipe))


def fetch(
    model: str | os.PathLike[str], *, revision: str | None = None, recipe: Recipe | None = None, **access: Any
) -> Fetched:
    """`access` is the Hub client's `token` and `local_files_only`."""
    name, recipe = os.fspath(model), recipe or Recipe()
    folder = Path(name).expanduser()
    is_local = name != "" and os.path.isdir(folder)
    if name in recipes.aliases() and not (is_local and (folder / "config.json").is_file()):
        recipe, is_local = recipe.over(recipes.aliases()[name]), False
        name = str(recipes.aliases()[name].hub_id)
    if is_local:
        return Fetched(str(folder.resolve()), None, folder.resolve(), recipe)
    folder = _download(name, revision or recipe.revision, access)
    return Fetched(name, folder.name, folder, recipe)


def identify(fetched: Fetched) -> Checkpoint:
    name, revision, folder, recipe = fetched
    if (folder / MANIFEST).is_file() and not (folder / "config.json").is_file():
        raise QsampleError(f"{name} is a bundle already, and this needs a transformers checkpoint")
    if not (folder / "config.json").is_file():
        raise QsampleError(f"{name} is not a transformers checkpoint: it has no config.json")
    if not any(folder.glob("*.safetensors")):
        raise QsampleError(
            f"{name} has no .safetensors weights. Other formats can run code when loaded, so qsample does not open "
            "them; if you trust the checkpoint, load it with transformers and call save_pretrained."
        )
    model_type = str(_read_json(folder / "config.json").get("model_type"))
    return Checkpoint(name, revision, folder, model_type, recipe.over(recipes.for_family(model_type)))


def _read_json(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise QsampleError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise QsampleError(f"{path} must hold a JSON object")
    return content


def _download(hub_id: str, revision: str | None, access: dict[str, Any]) -> Path:
    with needing_the_full_install(f"{hub_id} is not a folder here, and downloading it"):
        from huggingface_hub import errors

    unknown = (
        f"unknown model {hub_id!r}: it is not a folder, a model on the Hugging Face Hub that you can read, "
        f"or one of these aliases: {', '.join(recipes.aliases())}"
    )
    if hub_id.count("/") > 1 or hub_id.startswith((".", "/", "~")):
        raise QsampleError(unknown)
    try:
        # consolidated.safetensors is a second copy of the weights in Mistral's own layout.
        skipped = ["*/*", "consolidated*"]
        return snapshot(hub_id, revision=revision, allow_patterns=_WANTED, ignore_patterns=skipped, **access)
    except Exception as error:
        chain = [error, error.__cause__]
        gated = any(isinstance(link, errors.GatedRepoError) for link in chain)
        forbidden = any(getattr(getattr(link, "response", None), "status_code", 0) == 403 for link in chain)
        steps = (
            f"  1. Accept its terms at https://huggingface.co/{hub_id}\n"
            "  2. Run `hf auth login`, or set HF_TOKEN, with a token that may read gated models\n"
            "  3. Run this command again\n"
            "`--model smollm2` needs no login."
        )
        if gated or (forbidden and hub_id in [alias.hub_id for alias in recipes.aliases().values()]):
            raise QsampleError(f"{hub_id} is gated. To gain access:\n{steps}") from error
        if forbidden:
            raise QsampleError(f"{unknown}. If it is gated, gain access first:\n{steps}") from error
        if isinstance(error, errors.RevisionNotFoundError):
            raise QsampleError(f"{hub_id} has no revision {revision!r}") from error
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            raise QsampleError(unknown) from error
        raise QsampleError(f"cannot download {hub_id}, and it is not a folder here: {first_line(error)}") from error
