"""Read a manifest, which may be anyone's, and check that it agrees with itself."""

import json

import msgspec

from qsample.bundle.earlier_formats import completed
from qsample.bundle.layout import cache_length
from qsample.bundle.manifest import FORMAT_VERSION, PROCESSORS, Manifest, key_checksum
from qsample.options import CACHE_TYPES, MAX_CONTEXT, NATIVE
from qsample.params import BUILT_IN, NAMES, SamplingParams
from qsample.processing import TOKEN_STATE, WITHOUT_A_CONTEXT
from qsample.signature import IMAGE_EMBEDDINGS, MAX_CHUNK, Role

GENERATION = "generation"  # the only key with a checksum that no graph depends on, so a user may edit it


class NewerFormat(Exception):
    """The manifest is from a later release. The exception's argument is its format version."""


class _Header(msgspec.Struct):
    format_version: int
    key_checksums: dict[str, str] = {}


def read_manifest(data: bytes) -> Manifest:
    """Raises ValueError if the manifest is damaged, or no longer says what its graphs were exported with."""
    manifest, edited = read_edited_manifest(data)
    if fixed := [key for key in edited if key != GENERATION]:
        raise ValueError(f"{fixed[0]:.40} was edited, and only an export can change what the graphs were made with")
    _check_sizes(manifest)
    return manifest


def read_edited_manifest(data: bytes) -> tuple[Manifest, list[str]]:
    """A manifest, and the keys that were edited since it was written. Unknown keys are left for later releases."""
    content = json.loads(data)
    header = msgspec.convert(content, _Header)
    if header.format_version > FORMAT_VERSION:
        raise NewerFormat(header.format_version)
    manifest = completed(msgspec.convert(content, Manifest), content["options"])
    _check_consistent(manifest)
    edited = [key for key, expected in header.key_checksums.items() if key_checksum(content.get(key)) != expected]
    return manifest, edited


def _check_consistent(manifest: Manifest) -> None:
    for name in [*manifest.files, *(name for names in manifest.graphs.values() for name in names)]:
        if not name.strip(". ") or not name.isprintable() or any(character in name for character in "/\\:"):
            raise ValueError(f"{name!r} is not a plain file name")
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
    if (IMAGE_EMBEDDINGS in manifest.signature.token_widths) != (manifest.vision is not None):
        raise ValueError(f"vision goes with the input {IMAGE_EMBEDDINGS}")
    processing = manifest.processing
    if not (set(processing.built_in) <= BUILT_IN.keys() and 0 <= processing.window <= WITHOUT_A_CONTEXT):
        raise ValueError("processing has a built-in processor or a window that this qsample does not")
    if processing.own and not manifest.ranks and PROCESSORS not in manifest.graphs:
        raise ValueError(f"graphs lacks {PROCESSORS}")
    if not (manifest.graph_details or manifest.ranks):
        raise ValueError("it lacks graph_details")
    if unlisted := manifest.graph_details.keys() - manifest.graphs.keys():
        raise ValueError(f"graphs lacks {min(unlisted)!r:.40}")


def _check_sizes(manifest: Manifest) -> None:
    """Compare the manifest's sizes with its state's shapes. `Bundle` compares those with a graph's own."""
    for port in manifest.signature.state:
        if port.role == Role.CACHE and port.shape[2:3] != (cache_length(manifest.max_context),):
            raise ValueError(f"max_context is {manifest.max_context}, and the graphs' caches were made for another")
        if port.name == TOKEN_STATE and port.shape[1:] != (manifest.processing.remembered,):
            raise ValueError(f"processing does not agree with {TOKEN_STATE}")
        if port.role == Role.HISTORY and port.name != TOKEN_STATE and port.shape[1:] != (manifest.vocab_size,):
            raise ValueError(f"vocab_size is {manifest.vocab_size}, and the graphs were made for another")
    if (program := manifest.program) and not (
        1 < program.context <= program.longest_context <= MAX_CONTEXT
        and program.kv_cache in CACHE_TYPES
        and NATIVE in manifest.graphs
    ):
        raise ValueError("program has a context or a type of cache that no export gives, or lacks its graph")
    most = {"num_valid": manifest.vocab_size, "max_chunk": min(manifest.max_context, MAX_CHUNK)}
    for name, limit in most.items():
        if not 0 < getattr(manifest, name) <= limit:
            raise ValueError(f"{name} must be between 1 and {limit}, got {getattr(manifest, name)}")
