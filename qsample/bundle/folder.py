"""An opened bundle: its files, each checked before it is trusted, and the choice among its graphs."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import xxhash
from packaging.version import InvalidVersion, Version

from qsample.bundle.graph_files import external_files, input_shapes
from qsample.bundle.manifest import FORMAT_VERSION, MANIFEST, STEP, VISION, File, Manifest, checksum
from qsample.bundle.reading import NewerFormat, read_manifest
from qsample.errors import QsampleError, first_line
from qsample.options import PORTABLE
from qsample.signature import Signature

MODEL = "model.onnx"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
MTP = "mtp"  # the folder, and the kind, of the bundle within a bundle that holds a multi-token-prediction head
ATTACHED = "attached"  # the kind of a bundle from `qsample attach`
SPEECH = "speech"
RANK = "rank"  # the kind of each bundle within a split model's. Their folders are rank0, rank1 and so on
QNN_CONTEXT = "model.qnn"  # a folder of Qualcomm's machine code. No manifest can list a folder, so it is never shared
DAMAGED = "damaged_bundle"  # the code of an error that a fresh copy or export would mend
_KINDS = {
    "model": "a model and its sampler, which takes text and not audio: open it with LLM",
    SPEECH: "a speech model, which takes audio and not text: use Transcriber or `qsample transcribe`",
    "sampler": "the sampler alone: open it with LogitsSampler",
    MTP: "a multi-token-prediction head: open the folder above with LLM",
    RANK: "one rank of a split model: open the folder above with LLM",
    ATTACHED: "a model that was exported elsewhere: open it with LLM, or run it from your own loop",
}


class Runtime(NamedTuple):
    """The library that a back end runs graphs with."""

    name: str  # the runtime's key in a graph's `requires`
    version: str
    target: str  # the target to export for this runtime


class Runnable(NamedTuple):
    name: str
    path: Path
    signature: Signature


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


def difference(path: Path, expected: File) -> str | None:
    """How a file differs from what a manifest lists, if it does."""
    if os.path.exists(path) and not os.path.isfile(path):  # reading a pipe or a device might never end
        return "is not a regular file"
    found = checksum(path)
    if found == expected or (path.name == TOKENIZER and _as_exported(path) == expected):
        return None
    if found.size != expected.size:
        return f"has {found.size} bytes, not {expected.size}"
    return "does not match its checksum"


def inner_folders(manifest: Manifest) -> dict[str, str]:
    """The folders of the bundles within a bundle, and the kind of each."""
    folders = {f"{RANK}{number}": RANK for number in range(len(manifest.ranks))}
    has_head = manifest.kind == "model" and manifest.signature.has_hidden_states
    return folders | ({MTP: MTP} if has_head else {})


def wrong_kind(name: object, kind: str) -> QsampleError:
    return QsampleError(f"{name} holds {_KINDS.get(kind, 'an unknown kind of graph')}", field="model")


def template_file(name: str) -> str:
    return CHAT_TEMPLATE if name == "default" else f"chat_template.{name}.jinja"


def template_name(file: str) -> str | None:
    found = re.fullmatch(r"chat_template(?:\.(.+))?\.jinja", file)
    return None if found is None else found[1] or "default"


def is_bundle(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a bundle, or what is left of one."""
    folder = Path(path).expanduser()
    if os.path.isfile(folder / MANIFEST):
        return True
    return os.path.isfile(folder / MODEL) and not os.path.isfile(folder / "config.json")


class Bundle:
    """An opened bundle, which may be anyone's. A file is checked when it is first asked for."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.manifest = self._read_manifest()
        self.opened_ranks: list[Bundle] = []
        self._verified: set[str] = set()

    @property
    def ranks(self) -> list["Bundle"]:
        """The bundles that hold the graphs: a split model's ranks, or else this bundle alone."""
        if self.manifest.ranks and not self.opened_ranks:
            self.opened_ranks = [self._open_rank(*each) for each in enumerate(self.manifest.ranks)]
        return self.opened_ranks or [self]

    @property
    def inner_folders(self) -> dict[str, str]:
        return inner_folders(self.manifest)

    def file(self, name: str) -> Path:
        path = self.path / name
        if name not in self._verified:
            if name not in self.manifest.files:
                raise self.damaged(f"{MANIFEST} does not list {name}")
            try:
                if differs := difference(path, self.manifest.files[name]):
                    raise self.damaged(f"{name} {differs}")
            except OSError as error:
                raise self.damaged(f"cannot read {name}: {error.strerror}") from error
            self._verified.add(name)
        return path

    def check_files(self) -> None:
        """Check every file now, including those of the bundles within this one."""
        head = [Bundle(self.path / MTP)] if MTP in self.inner_folders else []
        for part in dict.fromkeys([self, *self.ranks, *head]):
            for name in part.manifest.files:
                part.file(name)

    def best_graph(self, runtime: Runtime) -> Runnable:
        """The most specialised step graph that `runtime` can run: the one that the fewest other runtimes can."""
        details, targets = self.manifest.graph_details, ", ".join(self.manifest.options.targets)
        steps = [name for name, graph in details.items() if graph.purpose == STEP and runtime.name in graph.requires]
        if not steps:
            raise QsampleError(
                f"{runtime.name} can run no graph of {self.path}, which was exported for {targets} in "
                f"{self.manifest.options.dtype}. Export it with --target {runtime.target}.",
                field="backend",
            )
        needs = {name: self._version(details[name].requires[runtime.name]) for name in steps}
        found = self._version(runtime.version.partition("-")[0])  # OpenVINO appends its build
        usable = [name for name in steps if needs[name] <= found]
        if not usable:
            raise QsampleError(f"{self.path} needs {runtime.name} {min(needs.values())} or later, and this is {found}")
        return self.runnable(min(usable, key=lambda name: len(details[name].requires)))

    def best_graphs(self, runtime: Runtime) -> dict[str, Runnable]:
        """The best step graph for `runtime` and the others of its target that a back end runs, keyed by purpose."""
        details = {name: graph for name, graph in self.manifest.graph_details.items() if graph.purpose != VISION}
        target = details[self.best_graph(runtime).name].target
        return {graph.purpose: self.runnable(name) for name, graph in details.items() if graph.target == target}

    def graph(self, name: str = PORTABLE) -> Path:
        """A graph's file, once it and the files that it reads have been checked."""
        graph, *_ = [self.file(each) for each in self.manifest.graphs[name]]
        with self._reading(graph):
            locations = external_files(graph)
        for location in sorted(locations):
            if location not in self.manifest.files:
                raise self.damaged(f"{graph.name} reads {location!r:.80}, which {MANIFEST} does not list")
            self.file(location)
        return graph

    def of_kind(self, *kinds: str) -> "Bundle":
        if self.manifest.kind not in kinds:
            raise wrong_kind(self.path, self.manifest.kind)
        return self

    def damaged(self, reason: str) -> QsampleError:
        return QsampleError(f"the bundle {self.path} is damaged: {reason}. Copy or export it again.", code=DAMAGED)

    @contextmanager
    def _reading(self, graph: Path) -> Iterator[None]:
        """Explain errors in reading a graph that matched its checksum. A lack of memory, say, is not damage."""
        try:
            yield
        except OSError as error:
            raise QsampleError(f"cannot read {graph}: {error.strerror}") from error
        except ValueError as error:
            raise self.damaged(f"{graph.name}: {first_line(error)}") from error

    def runnable(self, name: str) -> Runnable:
        """A graph and its signature, checked against each other because back ends allocate state by the signature."""
        path, signature = self.graph(name), self.manifest.graph_details[name].signature
        with self._reading(path):
            declared = input_shapes(path) if signature.state else {}
        for port in signature.state:
            shape = tuple(size if isinstance(size, int) else None for size in port.shape)
            if declared.get(port.name, shape) != shape:  # a runtime itself refuses a name that its graph lacks
                raise self.damaged(f"{port.name:.60} has another shape in {path.name} than in {MANIFEST}")
        return Runnable(name, path, signature)

    def _open_rank(self, number: int, fingerprint: str) -> "Bundle":
        name = f"{RANK}{number}"
        if not is_bundle(self.path / name):
            raise self.damaged(f"it lacks the folder {name}")
        rank = Bundle(self.path / name).of_kind(RANK)
        if rank.manifest.fingerprint != fingerprint:
            raise self.damaged(f"{name} is another rank, or is from another export")
        return rank

    def _version(self, text: str) -> Version:
        try:
            return Version(text)
        except InvalidVersion:
            raise self.damaged(f"{text!r:.40} is not a version") from None

    def _read_manifest(self) -> Manifest:
        if not os.path.isfile(self.path / MANIFEST):
            raise QsampleError(
                f"{self.path} is not a bundle: it has no {MANIFEST}. `qsample export` makes one.", code=DAMAGED
            )
        try:
            return read_manifest((self.path / MANIFEST).read_bytes())
        except NewerFormat as version:
            raise QsampleError(
                f"the bundle {self.path} has format version {version}, and this qsample reads up to "
                f"{FORMAT_VERSION}. Upgrade qsample to open this newer bundle."
            ) from None
        except (OSError, ValueError, RecursionError) as error:
            raise self.damaged(f"{MANIFEST}: {first_line(error)}") from error
