"""Find a checkpoint, by alias, hub id or folder, and bring it to disk. Nothing here imports torch."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from qsample.bundle import MANIFEST
from qsample.errors import QsampleError, first_line
from qsample.store import recipe as recipes
from qsample.store.hub.download import download_checkpoint
from qsample.store.recipe import Recipe

LICENSES = ("LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*")
_WANTED = ["*.json", "*.safetensors", "*.jinja", "*.model", "merges.txt", "vocab.txt", "README.md", *LICENSES]
# Only templates are wanted from subfolders. "consolidated" is a second copy of the weights, in Mistral's own layout.
_SKIPPED = [*(f"*/{pattern}" for pattern in _WANTED if pattern != "*.jinja"), "consolidated*"]
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "tekken.json")


@dataclass(frozen=True)
class Checkpoint:
    name: str  # the hub id, the absolute path, or a description of a model in memory
    revision: str | None
    folder: Path
    model_type: str
    recipe: Recipe
    adapter: Path | None = None  # the folder of a PEFT adapter. `folder` is then its base's, which may be the same.
    in_memory: bool = False  # if so, `folder` is a copy that lasts only as long as the export
    tokenizer: Any = field(default=None, compare=False, repr=False)  # the caller's, in place of the folder's

    @property
    def is_speech(self) -> bool:
        return self.model_type == "whisper"

    @property
    def folders(self) -> list[Path]:
        """The checkpoint's folders. An adapter's comes first, because its files override its base's."""
        return list(dict.fromkeys(filter(None, [self.adapter, self.folder])))

    @property
    def tokenizer_folder(self) -> Path | None:
        return next((each for each in self.folders if any((each / name).is_file() for name in _TOKENIZERS)), None)

    def read_json(self, name: str) -> dict[str, Any]:
        """The content of one of the checkpoint's JSON files, or {} if it lacks that file."""
        return next(filter(None, (_read_json(folder / name) for folder in self.folders)), {})


class Fetched(NamedTuple):
    """What a name leads to: a checkpoint, or the small files of a published bundle."""

    name: str
    revision: str | None
    folder: Path
    recipe: Recipe


def find(model: str | os.PathLike[str], *, revision: str | None = None, recipe: Recipe | None = None) -> Checkpoint:
    return identify(fetch(model, revision=revision, recipe=recipe))


def fetch(model: str | os.PathLike[str], *, revision: str | None = None, recipe: Recipe | None = None) -> Fetched:
    name, recipe = os.fspath(model), recipe or Recipe()
    folder = Path(name).expanduser()
    is_local = name != "" and os.path.isdir(folder)
    if name in recipes.aliases() and not (is_local and (folder / "config.json").is_file()):
        recipe, is_local = recipe.over(recipes.aliases()[name]), False
        name = str(recipes.aliases()[name].hub_id)
    if name.lower().endswith(".gguf") and not is_local:
        raise _gguf_refusal(name)
    if os.path.isfile(folder) and name not in recipes.aliases():
        raise QsampleError(f"{name} is a file. Name the folder that holds the checkpoint or the bundle.")
    if is_local:
        return Fetched(str(folder.resolve()), None, folder.resolve(), recipe)
    folder = download_checkpoint(name, revision or recipe.revision, _WANTED, _SKIPPED)
    return Fetched(name, folder.name, folder, recipe)


def identify(fetched: Fetched) -> Checkpoint:
    name, revision, folder, _ = fetched
    if (folder / MANIFEST).is_file() and not (folder / "config.json").is_file():
        raise QsampleError(f"{name} is a bundle already, and this needs a transformers checkpoint")
    adapter = folder if (folder / ADAPTER_CONFIG).is_file() else None
    if adapter and not (adapter / ADAPTER_WEIGHTS).is_file():
        raise _pickle_refusal(f"the adapter in {name}")
    base = fetched if adapter is None or _has_weights(folder) else _base_of(fetched)
    if not _has_weights(base.folder) and (any(base.folder.glob("*.gguf")) or base.name.lower().endswith("gguf")):
        raise _gguf_refusal(base.name)
    if not (base.folder / "config.json").is_file():
        raise QsampleError(f"{base.name} is not a transformers checkpoint: it has no config.json")
    if not _has_weights(base.folder):
        raise _pickle_refusal(base.name)
    model_type = str(_read_json(base.folder / "config.json").get("model_type"))
    recipe = base.recipe.over(recipes.for_family(model_type))
    return Checkpoint(name, revision, base.folder, model_type, recipe, adapter)


def _base_of(adapter: Fetched) -> Fetched:
    config = _read_json(adapter.folder / ADAPTER_CONFIG)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    try:
        if not isinstance(name, str) or not isinstance(revision, str | None):
            raise QsampleError("it names none")
        base = fetch(name, revision=revision, recipe=adapter.recipe)
        if (base.folder / ADAPTER_CONFIG).is_file():
            raise QsampleError(f"{name} has an adapter too. Merge that one first.")
    except QsampleError as error:
        raise error.at(f"base_model_name_or_path in the {ADAPTER_CONFIG} of {adapter.name}") from error
    return base


def _has_weights(folder: Path) -> bool:
    return any(path.name != ADAPTER_WEIGHTS for path in folder.glob("*.safetensors"))


def _pickle_refusal(name: str) -> QsampleError:
    return QsampleError(
        f"{name} has no .safetensors weights. Other formats can run code when loaded, so qsample does not open "
        "them; if you trust the checkpoint, load it with transformers and call save_pretrained."
    )


def _gguf_refusal(name: str) -> QsampleError:
    return QsampleError(f"{name} is in GGUF, which qsample does not read. Name the checkpoint that it was made from.")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), dict[str, Any]) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise QsampleError(f"cannot read {path}: {first_line(error)}") from error
