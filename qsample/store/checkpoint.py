"""Find a checkpoint, by alias, hub id, folder or GGUF file, and bring it to disk. Nothing here imports torch."""

import glob
import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from qsample.bundle import MANIFEST
from qsample.errors import ParameterError, QsampleError, first_line
from qsample.options import ONNXRUNTIME, PORTABLE, Options
from qsample.store import recipe as recipes
from qsample.store.gguf import names
from qsample.store.gguf.header import Header, read_header
from qsample.store.hub.download import download_checkpoint, list_files
from qsample.store.recipe import Recipe

LICENSES = ("LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*")
_WANTED = ["*.json", "*.safetensors", "*.jinja", "*.model", "merges.txt", "vocab.txt", "README.md", *LICENSES]
# Only templates are wanted from subfolders. "consolidated" is a second copy of the weights, in Mistral's own layout.
_SKIPPED = [*(f"*/{pattern}" for pattern in _WANTED if pattern != "*.jinja"), "consolidated*"]
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "tekken.json")
MXFP4 = "mxfp4"  # gpt-oss is published in nothing else, and transformers widens its experts as they load


@dataclass(frozen=True)
class Checkpoint:
    name: str  # the hub id, the absolute path, or a description of a model in memory
    revision: str | None
    folder: Path  # or a GGUF file that was named by itself, since the files beside it may be of any model
    model_type: str
    recipe: Recipe
    adapter: Path | None = None  # the folder of a PEFT adapter. `folder` is then its base's, which may be the same.
    in_memory: bool = False  # if so, `folder` is a copy that lasts only as long as the export
    tokenizer: Any = field(default=None, compare=False, repr=False)  # the caller's, in place of the folder's
    gguf: Header | None = field(default=None, compare=False, repr=False)  # if so, no other file describes the model
    base: "Checkpoint | None" = None  # an adapter's base, if the caller named it

    @property
    def is_speech(self) -> bool:
        return self.model_type == "whisper"

    @property
    def folders(self) -> list[Path]:
        """The checkpoint's folders. An adapter's comes first, because its files override its base's."""
        return list(dict.fromkeys(filter(None, [self.adapter, self.folder])))

    @property
    def tokenizer_folder(self) -> Path | None:
        return next((each for each in self._described if any((each / name).is_file() for name in _TOKENIZERS)), None)

    @property
    def _described(self) -> list[Path]:
        """The folders whose files describe the model."""
        return [each for each in self.folders if self.gguf is None or each == self.adapter]

    @property
    def weight_files(self) -> list[Path]:
        """The files that hold the base model's weights."""
        if self.gguf is not None:
            return list(self.gguf.paths)
        if (whole := self.folder / "model.safetensors").is_file():
            return [whole]
        shards = _read_json(self.folder / "model.safetensors.index.json").get("weight_map")
        if isinstance(shards, dict):
            return [self.folder / name for name in sorted({str(name) for name in shards.values()})]
        return sorted(path for path in self.folder.glob("*.safetensors") if path.name != ADAPTER_WEIGHTS)

    @property
    def quantization(self) -> dict[str, Any]:
        """How the base model's safetensors files are quantized, wherever its makers say so, or {} if they are not."""
        config = {} if self.gguf else _read_json(self.folder / "config.json")
        text = config.get("text_config")
        stated = config.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config")) or {}
        if not isinstance(stated, dict):
            raise QsampleError(f"the quantization_config of {self.name} is not a JSON object")
        if self.gguf or stated.get("quant_method") == MXFP4:
            return {}
        if stated.get("quant_method") in (None, "modelopt") and (
            own := _read_json(self.folder / "hf_quant_config.json")
        ):
            inner = own.get("quantization")
            return (inner if isinstance(inner, dict) else own) | {"quant_method": "modelopt"}
        if not stated and (own := _read_json(self.folder / "quantize_config.json")):  # from before transformers read it
            return {"quant_method": "gptq"} | own
        return stated

    @property
    def is_quantized(self) -> bool:
        return self.gguf.is_quantized if self.gguf else bool(self.quantization)

    def with_default_targets(self, options: Options) -> Options:
        """Leave `portable` out of a quantized checkpoint's default targets, as it needs its own copy of the weights."""
        is_default = not options.target and options.targets == (PORTABLE, ONNXRUNTIME)
        if is_default and options.keeps_integers and options.quantize != "fp8" and self.is_quantized:
            return replace(options, target=(ONNXRUNTIME,))
        return options

    def read_json(self, name: str) -> dict[str, Any]:
        """The content of one of the checkpoint's JSON files, or {} if it lacks that file."""
        default = self.gguf.generation_config if self.gguf and name == "generation_config.json" else {}
        return next(filter(None, (_read_json(folder / name) for folder in self._described)), default)


class Fetched(NamedTuple):
    """What a name leads to: a checkpoint, or the small files of a published bundle."""

    name: str
    revision: str | None
    folder: Path
    recipe: Recipe
    gguf: tuple[Path, ...] = ()  # the files of the GGUF model that the name means


def find(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    recipe: Recipe | None = None,
    base: "str | Checkpoint | None" = None,
) -> Checkpoint:
    return identify(fetch(model, revision=revision, recipe=recipe), base)


def fetch(model: str | os.PathLike[str], *, revision: str | None = None, recipe: Recipe | None = None) -> Fetched:
    name, recipe = os.fspath(model), recipe or Recipe()
    folder = Path(name).expanduser()
    is_local = name != "" and os.path.isdir(folder)
    if name in recipes.aliases() and not (is_local and (folder / "config.json").is_file()):
        recipe, is_local = recipe.over(recipes.aliases()[name]), False
        name = str(recipes.aliases()[name].hub_id)
    if os.path.isfile(folder) and name not in recipes.aliases():
        if not names.is_gguf(name):
            raise QsampleError(f"{name} is a file. Name the folder that holds the checkpoint or the bundle.")
        paths = tuple(folder.parent.resolve() / part for part in names.parts_of(folder.name))
        return Fetched(str(paths[0]), None, paths[0], recipe, paths)
    place, wanted = (name, None) if is_local else names.split_name(name)
    if is_local or (wanted and os.path.isdir(folder := Path(place).expanduser())):
        return _in_folder(folder.resolve(), wanted, recipe)
    if names.is_gguf(name) and not wanted and (name.count("/") != 1 or name.startswith((".", "/", "~"))):
        raise QsampleError(f"there is no file {name}")
    return _on_hub(place, wanted, revision or recipe.revision, recipe)


def _in_folder(folder: Path, wanted: str | None, recipe: Recipe) -> Fetched:
    if wanted or not _is_other_than_gguf(folder):
        present = [*folder.glob("*"), *(folder.glob("*/*") if wanted else ())]
        files = names.choose(str(folder), [path.relative_to(folder).as_posix() for path in present], wanted)
        if paths := tuple(folder / file for file in files):
            return Fetched(str(paths[0]), None, folder, recipe, paths)
    return Fetched(str(folder), None, folder, recipe)


def _on_hub(repo: str, wanted: str | None, revision: str | None, recipe: Recipe) -> Fetched:
    if wanted is None:
        folder = download_checkpoint(repo, revision, _WANTED, _SKIPPED)
        if _is_other_than_gguf(folder):
            return Fetched(repo, folder.name, folder, recipe)
    if files := names.choose(repo, list_files(repo, revision), wanted):
        folder = download_checkpoint(repo, revision, [*map(glob.escape, files), "README.md", *LICENSES], [])
        return Fetched(f"{repo}/{files[0]}", folder.name, folder, recipe, tuple(folder / file for file in files))
    return Fetched(repo, folder.name, folder, recipe)


def _is_other_than_gguf(folder: Path) -> bool:
    """Whether a folder holds a checkpoint, an adapter or a bundle, which comes before any GGUF file there."""
    return _has_weights(folder) or (folder / ADAPTER_CONFIG).is_file() or (folder / MANIFEST).is_file()


def identify(fetched: Fetched, named_base: "str | Checkpoint | None" = None) -> Checkpoint:
    """`named_base` is the base of an adapter, in place of the one that it names or lies beside."""
    name, revision, folder, *_ = fetched
    if fetched.gguf and named_base is None:
        header = read_header(fetched.gguf)
        recipe = fetched.recipe.over(recipes.for_family(header.model_type))
        return Checkpoint(name, revision, folder, header.model_type, recipe, gguf=header)
    if (folder / MANIFEST).is_file() and not (folder / "config.json").is_file():
        raise QsampleError(f"{name} is a bundle already, and this needs a transformers checkpoint")
    adapter = folder if (folder / ADAPTER_CONFIG).is_file() and not fetched.gguf else None
    if named_base is not None and adapter is None:
        raise ParameterError(f"base is for an adapter, and {name} has no {ADAPTER_CONFIG}", field="base")
    if adapter and not (adapter / ADAPTER_WEIGHTS).is_file():
        raise _pickle_refusal(f"the adapter in {name}")
    if adapter and (named_base is not None or not _has_weights(folder)):
        base = named_base if isinstance(named_base, Checkpoint) else identify(_base_of(fetched, named_base))
        return replace(base, name=name, revision=revision, adapter=adapter, base=None if named_base is None else base)
    if not (folder / "config.json").is_file():
        raise QsampleError(f"{name} is not a transformers checkpoint: it has no config.json")
    if not _has_weights(folder):
        raise _pickle_refusal(name)
    model_type = str(_read_json(folder / "config.json").get("model_type"))
    recipe = fetched.recipe.over(recipes.for_family(model_type))
    return Checkpoint(name, revision, folder, model_type, recipe, adapter)


def _base_of(adapter: Fetched, named: str | None) -> Fetched:
    config = _read_json(adapter.folder / ADAPTER_CONFIG) if named is None else {"base_model_name_or_path": named}
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    try:
        if not isinstance(name, str) or not isinstance(revision, str | None):
            raise QsampleError("it names none")
        base = fetch(name, revision=revision, recipe=adapter.recipe)
        if (base.folder / ADAPTER_CONFIG).is_file() and not base.gguf:
            raise QsampleError(f"{name} has an adapter too. Merge that one first.")
    except QsampleError as error:
        own = f"base_model_name_or_path in the {ADAPTER_CONFIG} of {adapter.name}, which --base overrides"
        raise error.at(own if named is None else "base") from error
    return base


def _has_weights(folder: Path) -> bool:
    return any(path.name != ADAPTER_WEIGHTS for path in folder.glob("*.safetensors"))


def _pickle_refusal(name: str) -> QsampleError:
    return QsampleError(
        f"{name} has no .safetensors weights. Other formats can run code when loaded, so qsample does not open "
        "them; if you trust the checkpoint, load it with transformers and call save_pretrained."
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), dict[str, Any]) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise QsampleError(f"cannot read {path}: {first_line(error)}") from error
