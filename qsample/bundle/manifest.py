"""What a bundle's manifest, `qsample.json`, holds, and how it is written (see docs/reference/bundles.md)."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import xxhash

from qsample.bundle.reply_formats import ReasoningFormat, ToolFormat
from qsample.bundle.speech import Speech
from qsample.bundle.vision import Vision
from qsample.options import PORTABLE, Options, stored
from qsample.processing import Processing
from qsample.signature import Port, Signature

FORMAT_VERSION = 3
MANIFEST = "qsample.json"
_WITHOUT_CHECKSUM = ("format_version", "source", "files", "key_checksums")  # the last three change on sharing
# What a graph is for.
STEP = "step"  # prefill and decode
DECODE = "decode"  # a step of one token and its drafts, beside a STEP whose sequence axis is static
DENSE = "dense"  # the rows that a STEP without control flow left pending
SCORE = "score"  # the log-probabilities of a prompt's own tokens, from tensors inside a STEP
ENCODER = "encoder"  # from a window of audio to one slot's fixed state
VISION = "vision"  # from a tile of an image to the embeddings of its tokens
PROCESSORS = "processors"  # the name of the graph that holds the user's processors alone. It is of no target


@dataclass(frozen=True)
class Source:
    model: str  # a hub id, or "./" and a folder's name. Earlier formats may hold a whole path
    revision: str | None
    architecture: str
    license: str | None
    folder_key: str | None = None  # lets the machine that exported a checkpoint's folder find it again
    base: "Source | None" = None  # of an adapter, if the export was given one in place of the adapter's own


@dataclass(frozen=True)
class Weights:
    """What became of the weights of a quantized checkpoint."""

    scheme: str  # how the checkpoint stored them
    kept: int  # matrices that have exactly the checkpoint's weights, as integers or FP8 with their scales
    rounded: int  # matrices that the export rounded. Those that are neither are floats
    rounded_to: str | None  # the coarsest rounding that the export did, as a mode of `quantize`
    is_symmetric: bool  # whether no matrix has zero points or a negative scale


@dataclass(frozen=True)
class Generation:
    defaults: dict[str, Any] = field(default_factory=dict)  # SamplingParams fields
    eos_token_ids: tuple[int, ...] = ()
    bos_token_id: int | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # the chat template's `bos_token` and the like
    tool_formats: tuple[ToolFormat, ...] = ()  # from the user's recipe
    reasoning_formats: tuple[ReasoningFormat, ...] = ()
    has_only_own_formats: bool = False  # earlier exports listed their family's built-in formats too
    do_sample: bool | None = None  # whether transformers would sample from the checkpoint, if that is known
    chat_bos: int | None = None  # the id that goes before a chat's prompt, unless the template has written it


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
class ProgramDetails:
    version: int
    files: tuple[str, ...]  # the program's own, then the weight files that it reads
    context: int  # the one that it opens with, unless another is asked for
    longest_context: int
    is_unbounded: bool  # whether that is the model's own limit, and not that of a table made for `max_context`
    kv_cache: str = "float32"  # the type of its cache, unless another is asked for


@dataclass(frozen=True)
class Manifest:
    kind: str  # "model", "speech", "sampler", "mtp", "rank" or "attached"
    vocab_size: int
    num_valid: int  # ids from here on are never sampled
    max_context: int  # the graphs' context
    max_chunk: int
    options: Options
    signature: Signature  # the signature that `model.onnx` has, or would have
    graphs: dict[str, tuple[str, ...]]  # by the graph's name: its file, then the weight files that it reads
    source: Source | None = None
    generation: Generation = field(default_factory=Generation)
    files: dict[str, File] = field(default_factory=dict)
    graph_details: dict[str, Graph] = field(default_factory=dict)  # by the graph's name
    own_inputs: tuple[Port, ...] = ()  # an attached model's inputs, beside those in `signature`
    speech: Speech | None = None
    vision: Vision | None = None
    weights: Weights | None = None
    ranks: tuple[str, ...] = ()  # the `fingerprint` of each rank of a split model. The ranks hold all its graphs
    program: ProgramDetails | None = None
    unfused: str | None = None  # why a model has no program, if that is for one of its layers
    processing: Processing = field(default_factory=Processing)
    format_version: int = FORMAT_VERSION  # a bundle keeps the format that it was exported in
    retired_options: dict[str, str] = field(default_factory=dict)  # see earlier_formats.py. Stored within `options`

    @property
    def fingerprint(self) -> str:
        """A checksum of all the bundle's files, so that the ranks of two exports cannot be mixed."""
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
    plain = replace(manifest, files=files, options=replace(manifest.options, processors=()))
    content: dict[str, Any] = {"format_version": manifest.format_version} | asdict(plain)
    content["options"] = stored(manifest.options) | content.pop("retired_options")
    (folder / MANIFEST).write_bytes(encode_manifest(content))


def encode_manifest(content: Mapping[str, Any]) -> bytes:
    """The manifest's file, with a checksum of each key so that an edit can be noticed."""
    checksums = {key: key_checksum(value) for key, value in content.items() if key not in _WITHOUT_CHECKSUM}
    return (json.dumps({**content, "key_checksums": checksums}, indent=1) + "\n").encode()


def key_checksum(value: Any) -> str:
    """The checksum of a key's value. It survives a JSON tool that reorders keys, or writes 1.0 as 1."""
    with_floats = json.loads(json.dumps(value), parse_int=float)
    return xxhash.xxh3_64_hexdigest(json.dumps(with_floats, sort_keys=True).encode())
