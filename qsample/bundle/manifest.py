"""A bundle's manifest, `qsample.json` (see docs/bundles.md)."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

import xxhash

from qsample.bundle.edits import GENERATION, KEY_CHECKSUMS, edited_keys, with_key_checksums
from qsample.bundle.layout import cache_length
from qsample.bundle.reply_formats import ReasoningFormat, ToolFormat
from qsample.bundle.speech import Speech
from qsample.options import ONNXRUNTIME, PORTABLE, Options, stored
from qsample.params import NAMES, SamplingParams
from qsample.signature import MAX_CHUNK, Port, Role, Signature

FORMAT_VERSION = 2
MANIFEST = "qsample.json"
# What a graph is for.
STEP = "step"  # prefill and decode
DECODE = "decode"  # a step of one token and its drafts, beside a STEP whose sequence axis is static
DENSE = "dense"  # the rows that a STEP without control flow left pending
SCORE = "score"  # the log-probabilities of a prompt's own tokens, from tensors inside a STEP
ENCODER = "encoder"  # from a window of audio to one slot's fixed state


class NewerFormat(Exception):
    """Its argument is the version."""


@dataclass(frozen=True)
class Source:
    model: str  # a hub id, or "./" and a folder's name. Releases up to 0.3 wrote the folder's path
    revision: str | None
    architecture: str
    license: str | None
    folder_key: str | None = None  # by which the machine that exported a folder finds it again


@dataclass(frozen=True)
class Generation:
    defaults: dict[str, Any] = field(default_factory=dict)  # SamplingParams fields
    eos_token_ids: tuple[int, ...] = ()
    bos_token_id: int | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # the chat template's `bos_token` and the like
    tool_formats: tuple[ToolFormat, ...] = ()  # the recipe's
    reasoning_formats: tuple[ReasoningFormat, ...] = ()
    do_sample: bool | None = None  # whether transformers would sample from the checkpoint, if that is known


@dataclass(frozen=True)
class File:
    size: int
    xxh3_128: str


@dataclass(frozen=True)
class Graph:
    target: str
    purpose: str
    requires: dict[str, str]  # the runtimes that can run it, and the least version of each
    signature: Signature


@dataclass(frozen=True)
class Manifest:
    kind: str  # "model", "speech", "sampler", "mtp", "rank" or "attached"
    vocab_size: int
    num_valid: int  # ids from here on are never sampled
    max_context: int
    max_chunk: int
    options: Options
    signature: Signature  # that `model.onnx` has, or would have
    graphs: dict[str, tuple[str, ...]]  # by the graph's name: its file, then the weight files that it reads
    source: Source | None = None
    generation: Generation = field(default_factory=Generation)
    files: dict[str, File] = field(default_factory=dict)
    graph_details: dict[str, Graph] = field(default_factory=dict)  # by the graph's name
    own_inputs: tuple[Port, ...] = ()  # of an attached model, beside those in `signature`
    speech: Speech | None = None
    ranks: tuple[str, ...] = ()  # of a split model, whose graphs are all in its ranks: the `fingerprint` of each

    @property
    def fingerprint(self) -> str:
        """Of its files, so that the ranks of two exports cannot be mixed."""
        listed = " ".join(f"{name} {file.xxh3_128}" for name, file in sorted(self.files.items()))
        return xxhash.xxh3_128_hexdigest(listed.encode())


def graph_name(target: str, purpose: str) -> str:
    if purpose == STEP:
        return target
    return purpose if target == PORTABLE else f"{target}.{purpose}"


def graph_file(name: str) -> str:
    return "model.onnx" if name == PORTABLE else f"model.{name}.onnx"


def checksum(path: Path) -> File:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return File(path.stat().st_size, digest.hexdigest())


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Finish a bundle: record every file that is in `folder` now."""
    paths = (path for path in sorted(folder.iterdir()) if path.name != MANIFEST and path.is_file())
    files = {path.name: checksum(path) for path in paths}
    # Format 2 may lack `model.onnx`, or have state of other roles. Any other bundle stays open to earlier releases.
    is_plain = all(port.role in (Role.HISTORY, Role.CACHE) for port in manifest.signature.state)
    version = 1 if PORTABLE in manifest.graphs and is_plain and manifest.options.ranks == 1 else FORMAT_VERSION
    content = {"format_version": version, **asdict(replace(manifest, files=files)), "options": stored(manifest.options)}
    (folder / MANIFEST).write_text(json.dumps(with_key_checksums(content), indent=1) + "\n", encoding="utf-8")


def read_manifest(data: bytes) -> Manifest:
    """ValueError if it is damaged, or no longer says what its graphs were exported with."""
    manifest, edited = read_edited_manifest(data)
    if fixed := [key for key in edited if key != GENERATION]:
        raise ValueError(f"{fixed[0]:.40} was edited, and only an export can change what the graphs were made with")
    _check_sizes(manifest)
    return manifest


def read_edited_manifest(data: bytes) -> tuple[Manifest, list[str]]:
    """A manifest, and the keys that were edited since it was written. ValueError if it is not a manifest."""
    content = parse(dict, json.loads(data), MANIFEST)
    version = parse(int, content.get("format_version"), "format_version")
    if version > FORMAT_VERSION:
        raise NewerFormat(version)
    manifest: Manifest = parse(Manifest, content, "")
    _check_names([*manifest.files, *(name for names in manifest.graphs.values() for name in names)])
    if not (manifest.graphs or manifest.ranks) or not all(manifest.graphs.values()):
        raise ValueError("graphs names no file")
    stages, shards = manifest.options.pipeline_parallel, manifest.options.tensor_parallel
    is_split = manifest.kind == "model" and (stages, shards) != (1, 1)
    if min(stages, shards) < 1 or len(manifest.ranks) != (stages * shards if is_split else 0):
        raise ValueError("ranks does not agree with the options")
    for name in manifest.generation.defaults.keys() - set(NAMES):
        raise ValueError(f"generation.defaults sets {name!r:.60}, which is not a sampling parameter of this qsample")
    SamplingParams(**manifest.generation.defaults)
    if (manifest.kind == "speech") != (manifest.speech is not None):
        raise ValueError("speech goes with the kind of that name")
    if not (manifest.graph_details or manifest.ranks):
        manifest = _with_details(manifest)
    if unlisted := manifest.graph_details.keys() - manifest.graphs.keys():
        raise ValueError(f"graphs lacks {min(unlisted)!r:.40}")
    return manifest, edited_keys(content, parse(dict[str, str], content.get(KEY_CHECKSUMS, {}), KEY_CHECKSUMS))


def _check_sizes(manifest: Manifest) -> None:
    """Hold the sizes to the state's shapes, which are held to a graph when a back end asks for it."""
    for port in manifest.signature.state:
        if port.role == Role.CACHE and port.shape[2:3] != (cache_length(manifest.max_context),):
            raise ValueError(f"max_context is {manifest.max_context}, and the graphs' caches were made for another")
        if port.role == Role.HISTORY and port.shape[1:] != (manifest.vocab_size,):
            raise ValueError(f"vocab_size is {manifest.vocab_size}, and the graphs were made for another")
    most = {"num_valid": manifest.vocab_size, "max_chunk": min(manifest.max_context, MAX_CHUNK)}
    for name, limit in most.items():
        if not 0 < getattr(manifest, name) <= limit:
            raise ValueError(f"{name} must be between 1 and {limit}, got {getattr(manifest, name)}")


def _with_details(manifest: Manifest) -> Manifest:
    """qsample 0.2 recorded one signature, and no roles."""

    def with_role(port: Port) -> Port:
        if port.name.startswith(("key_cache_", "value_cache_")):
            return replace(port, role=Role.CACHE, time_axis=2)
        return replace(port, role=Role.HISTORY)

    signature = replace(manifest.signature, state=tuple(map(with_role, manifest.signature.state)))
    runtimes = ["onnxruntime-cuda", "onnxruntime-tensorrt", "openvino", "tensorrt", "tensorrt-rtx"]
    if manifest.options.dtype != "bfloat16":
        runtimes.append("onnxruntime")
    details = {
        PORTABLE: Graph(PORTABLE, STEP, dict.fromkeys(runtimes, "0"), signature),
        ONNXRUNTIME: Graph(ONNXRUNTIME, STEP, {"onnxruntime": "0"}, signature.in_float32()),
    }
    if PORTABLE not in manifest.graphs:
        raise ValueError("it lacks graph_details")
    details = {name: graph for name, graph in details.items() if name in manifest.graphs}
    options = replace(manifest.options, max_context=manifest.max_context)
    return replace(manifest, options=options, signature=signature, graph_details=details)


def _check_names(names: Iterable[str]) -> None:
    for name in names:
        if not name.strip(". ") or not name.isprintable() or any(character in name for character in "/\\:"):
            raise ValueError(f"{name!r} is not a plain file name")


def parse(kind: Any, value: Any, where: str) -> Any:
    """JSON `value` as the annotated type `kind`. Unknown keys are left for later releases to use."""
    origin, args = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind):
        value = parse(dict, value, where)
        known = {f.name: f.type for f in fields(kind) if f.name in value}
        try:
            return kind(**{name: parse(t, value[name], f"{where}.{name}".lstrip(".")) for name, t in known.items()})
        except TypeError:
            missing = [f.name for f in fields(kind) if f.name not in value]
            raise ValueError(f"{where or 'it'} lacks {missing[0]}") from None
    if origin is UnionType:
        return parse(next((arg for arg in args if arg is type(value)), args[0]), value, where)
    if origin is dict:
        return {key: parse(args[1], item, f"{where}.{key}") for key, item in parse(dict, value, where).items()}
    if origin is tuple:
        return tuple(parse(args[0], item, where) for item in parse(list, value, where))
    if kind is Any or type(value) is kind or (kind is float and type(value) is int):
        return value
    raise ValueError(f"{where} must be {kind.__name__}, got {value!r:.40}")
