"""The bundle folder and its manifest, `qsample.json` (see docs/bundles.md)."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

import xxhash

from qsample.errors import QsampleError, first_line
from qsample.graph_files import external_files
from qsample.signature import Signature

FORMAT_VERSION = 1
MANIFEST = "qsample.json"
MODEL = "model.onnx"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
PORTABLE = "portable"
MTP = "mtp"  # the folder, and the kind, of the bundle within a bundle that holds a multi-token-prediction head
_KINDS = {
    "model": "a model and its sampler: open it with LLM",
    "sampler": "the sampler alone: open it with LogitsSampler",
    MTP: "a multi-token-prediction head: open the folder above with LLM",
    "attached": "a model that was exported elsewhere: its cache is its own, so run it from your own loop",
}


@dataclass(frozen=True)
class Options:
    """What the export was asked for."""

    dtype: str = "float32"
    quantize: str | None = None
    calibration: str | None = None  # "self", or the name of the text file
    max_top_k: int = 512
    return_probs: bool = False
    control_flow: bool = True
    opset: int = 24
    batch_size: int | None = None  # None leaves the axis dynamic
    prefill_length: int | None = None
    coarse_head: bool = False
    tune: str = "latency"
    speculative_tokens: int = 0


@dataclass(frozen=True)
class Source:
    model: str  # a hub id or an absolute path
    revision: str | None
    architecture: str
    license: str | None


@dataclass(frozen=True)
class Generation:
    defaults: dict[str, float | int] = field(default_factory=dict)  # SamplingParams fields
    eos_token_ids: tuple[int, ...] = ()
    bos_token_id: int | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # the chat template's `bos_token` and the like


@dataclass(frozen=True)
class File:
    size: int
    xxh3_128: str


@dataclass(frozen=True)
class Manifest:
    kind: str  # "model", "sampler", "mtp" or "attached"
    vocab_size: int
    num_valid: int  # ids from here on are never sampled
    max_context: int
    max_chunk: int
    options: Options
    signature: Signature
    graphs: dict[str, tuple[str, ...]]  # by variant: the graph's file, then the weight files that it reads
    source: Source | None = None
    generation: Generation = field(default_factory=Generation)
    files: dict[str, File] = field(default_factory=dict)


def checksum(path: Path) -> File:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return File(path.stat().st_size, digest.hexdigest())


def _as_exported(path: Path) -> File | None:
    """The checksum of a tokenizer in the export's own layout. transformers' `save_pretrained` lays it out anew."""
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception:
        return None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    content = tokenizer.to_str().encode()
    return File(len(content), xxhash.xxh3_128_hexdigest(content))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Finish a bundle: record every file that is in `folder` now."""
    paths = (path for path in sorted(folder.iterdir()) if path.name != MANIFEST and path.is_file())
    files = {path.name: asdict(checksum(path)) for path in paths}
    content = {"format_version": FORMAT_VERSION, **asdict(manifest), "files": files}
    (folder / MANIFEST).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def is_bundle(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a bundle, or what is left of one."""
    folder = Path(path).expanduser()
    has = lambda name: os.path.isfile(folder / name)  # noqa: E731
    return has(MANIFEST) or (has(MODEL) and not has("config.json"))


class Bundle:
    """An opened bundle, which may be anyone's. A file is checked when it is first asked for."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.manifest = self._read_manifest()
        self._verified: set[str] = set()

    def file(self, name: str) -> Path:
        path = self.path / name
        if name not in self._verified:
            if name not in self.manifest.files:
                raise self.damaged(f"{MANIFEST} does not list {name}")
            if os.path.exists(path) and not os.path.isfile(path):  # reading a pipe or a device might never end
                raise self.damaged(f"{name} is not a regular file")
            try:
                found = checksum(path)
            except OSError as error:
                raise self.damaged(f"cannot read {name}: {error.strerror}") from error
            expected = self.manifest.files[name]
            if found != expected and name == TOKENIZER and _as_exported(path) == expected:
                found = expected
            if found.size != expected.size:
                raise self.damaged(f"{name} has {found.size} bytes, not {expected.size}")
            if found != expected:
                raise self.damaged(f"{name} does not match its checksum")
            self._verified.add(name)
        return path

    def graph(self, variant: str = PORTABLE) -> Path:
        """The graph tuned for `variant` if there is one, else `model.onnx`."""
        graphs = self.manifest.graphs
        graph, *_ = [self.file(name) for name in graphs.get(variant, graphs[PORTABLE])]
        try:
            locations = external_files(graph)
        except (OSError, ValueError) as error:
            raise self.damaged(f"{graph.name}: {first_line(error)}") from error
        for location in sorted(locations):
            if location not in self.manifest.files:
                raise self.damaged(f"{graph.name} reads {location!r:.80}, which {MANIFEST} does not list")
            self.file(location)
        return graph

    def of_kind(self, kind: str) -> "Bundle":
        if self.manifest.kind != kind:
            raise QsampleError(f"{self.path} holds {_KINDS.get(self.manifest.kind, 'an unknown kind of graph')}")
        return self

    def damaged(self, reason: str) -> QsampleError:
        return QsampleError(f"the bundle {self.path} is damaged: {reason}. Copy or export it again.")

    def _read_manifest(self) -> Manifest:
        if not os.path.isfile(self.path / MANIFEST):
            raise QsampleError(f"{self.path} is not a bundle: it has no {MANIFEST}. `qsample export` makes one.")
        try:
            content = json.loads((self.path / MANIFEST).read_bytes())
            version = _parse(int, _parse(dict, content, MANIFEST).get("format_version"), "format_version")
            if version > FORMAT_VERSION:
                raise QsampleError(
                    f"the bundle {self.path} has format version {version}, and this qsample reads up to "
                    f"{FORMAT_VERSION}. Upgrade qsample to open this newer bundle."
                )
            manifest: Manifest = _parse(Manifest, content, "")
            _check_names([*manifest.files, *(name for names in manifest.graphs.values() for name in names)])
            if not manifest.graphs.get(PORTABLE) or not all(manifest.graphs.values()):
                raise ValueError("graphs names no file")
        except (OSError, ValueError, RecursionError) as error:
            raise self.damaged(f"{MANIFEST}: {first_line(error)}") from error
        return manifest


def _check_names(names: Iterable[str]) -> None:
    for name in names:
        if not name.strip(". ") or not name.isprintable() or any(character in name for character in "/\\:"):
            raise ValueError(f"{name!r} is not a plain file name")


def _parse(kind: Any, value: Any, where: str) -> Any:
    """JSON `value` as the annotated type `kind`. Unknown keys are left for later releases to use."""
    origin, args = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind):
        value = _parse(dict, value, where)
        known = {f.name: f.type for f in fields(kind) if f.name in value}
        try:
            return kind(**{name: _parse(t, value[name], f"{where}.{name}".lstrip(".")) for name, t in known.items()})
        except TypeError:
            missing = [f.name for f in fields(kind) if f.name not in value]
            raise ValueError(f"{where or 'it'} lacks {missing[0]}") from None
    if origin is UnionType:
        return _parse(next((arg for arg in args if arg is type(value)), args[0]), value, where)
    if origin is dict:
        return {key: _parse(args[1], item, f"{where}.{key}") for key, item in _parse(dict, value, where).items()}
    if origin is tuple:
        return tuple(_parse(args[0], item, where) for item in _parse(list, value, where))
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    raise ValueError(f"{where} must be {kind.__name__}, got {value!r:.40}")
