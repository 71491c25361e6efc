"""The files of a bundle that are shared. The same rules hold when it is saved, uploaded or downloaded."""

import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import xxhash

from qsample.backends.tensorrt.plan import PLAN
from qsample.bundle import MANIFEST, Bundle, Source
from qsample.bundle.manifest import File, encode_manifest

Contents = dict[str, Path | bytes]  # each file or its bytes, keyed by its path within the bundle


def shared_names(bundle: Bundle) -> list[str]:
    """The manifest's files, less any TensorRT plan, which is machine code. Some file systems ignore case."""
    return [name for name in bundle.manifest.files if not name.lower().startswith((PLAN, MANIFEST))]


def hub_id(source: Source | None) -> str | None:
    """The Hub id of a bundle's checkpoint, or None if that was a folder."""
    named = source and source.revision and re.fullmatch(r"(\w[\w.-]*(/\w[\w.-]*)?)(/.+\.(?i:gguf))?", source.model)
    return named[1] if named else None


def short_name(path: str) -> str:
    """The last name of a path. The "./" keeps it from being taken for somebody's hub id."""
    last = re.split(r"[/\\]", path.rstrip("/\\"))[-1]
    return f"./{last if last.strip('.') else 'checkpoint'}"


def contents(bundle: Bundle, added: Mapping[str, bytes]) -> Contents:
    """The checked files of a bundle and of those within it, with manifests to match."""
    for name in bundle.manifest.graphs:
        bundle.graph(name)
    files: Contents = {name: bundle.file(name) for name in shared_names(bundle)}
    files |= {**added, MANIFEST: _manifest(bundle, added)}
    for folder, kind in bundle.inner_folders.items():
        inner = contents(Bundle(bundle.path / folder).of_kind(kind), {})
        files |= {f"{folder}/{name}": content for name, content in inner.items()}
    return files


def write_contents(files: Contents, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
        else:
            shutil.copyfile(content, folder / name)


def _manifest(bundle: Bundle, added: Mapping[str, bytes]) -> bytes:
    content = json.loads((bundle.path / MANIFEST).read_bytes())  # keeps its format, and other releases' keys
    files = {name: bundle.manifest.files[name] for name in shared_names(bundle)}
    files |= {name: File(len(data), xxhash.xxh3_128_hexdigest(data)) for name, data in added.items()}
    content["files"] = {name: asdict(file) for name, file in files.items()}
    if (source := bundle.manifest.source) and not hub_id(source):  # an older bundle, or a stranger's, may hold a path
        content["source"] |= {"model": short_name(source.model), "revision": None}
    return encode_manifest(content)
