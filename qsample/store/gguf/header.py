"""Read the header of a GGUF file, which may be anyone's: its metadata, and where each tensor lies.

The gguf package's reader takes seconds over a large vocabulary, and trusts every count in the file.
"""

import mmap
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from qsample.errors import QsampleError

FLOAT_TYPES = (0, 1, 28, 30)  # ggml's numbers for F32, F16, F64 and BF16
# transformers' model type for each architecture that qsample reads.
MODEL_TYPES = {name: name for name in ("gemma", "gemma2", "llama", "phi3", "qwen2", "qwen3")}
MODEL_TYPES |= {"gemma3": "gemma3_text", "qwen3moe": "qwen3_moe"}
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING["penalty_repeat"] = "repetition_penalty"


class Entry(NamedTuple):
    """Where a tensor lies."""

    path: Path
    offset: int
    shape: tuple[int, ...]  # in torch's order
    type: int


@dataclass(frozen=True)
class Header:
    """The header of a model, which may be split over several files."""

    paths: tuple[Path, ...]
    metadata: dict[str, Any]
    tensors: dict[str, Entry]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    @property
    def model_type(self) -> str:
        return "mixtral" if self.metadata.get("llama.expert_count") else MODEL_TYPES[self.architecture]

    @property
    def is_quantized(self) -> bool:
        return any(entry.type not in FLOAT_TYPES for entry in self.tensors.values())

    @property
    def generation_config(self) -> dict[str, Any]:
        """The sampling settings that the file recommends, as `generation_config.json` would give them."""
        stated = {ours: self.metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
        return {name: round(x, 6) if isinstance(x, float) else x for name, x in stated.items() if x is not None}


def read_header(paths: Sequence[Path]) -> Header:
    """The header of a model that qsample can export. `paths` are its files in order."""
    parts = [read_file(path) for path in paths]
    tensors = {name: entry for part in parts for name, entry in part.tensors.items()}
    header = Header(tuple(paths), parts[0].metadata, tensors)
    if (count := header.metadata.get("split.count") or 1) != len(paths):
        raise QsampleError(
            f"{paths[0]} is one of {count!r:.20} parts. Keep them together, under names that end like "
            "-00001-of-00003.gguf."
        )
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise QsampleError(f"{paths[0]} is not a language model: its general.type is {kind!r:.40}")
    if header.architecture not in MODEL_TYPES:
        raise QsampleError(
            f"{paths[0]} has the architecture {header.architecture!r:.40}, and from GGUF qsample reads only "
            f"{', '.join(sorted(MODEL_TYPES))}. Name the checkpoint that it was made from."
        )
    return header


def read_file(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise QsampleError(f"{path} is not a GGUF file. If it came from git, fetch it with `git lfs pull`.")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return _parse(path, _Cursor(content))
    except QsampleError:
        raise
    except OSError as error:
        raise QsampleError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise QsampleError(f"{path} is damaged or cut short: {error}") from error


def _parse(path: Path, cursor: "_Cursor") -> Header:
    if (version := cursor.number("I")) not in (2, 3):
        raise QsampleError(f"{path} is in GGUF version {version}, and qsample reads 2 and 3, little-endian")
    tensor_count, key_count = cursor.count(), cursor.count()
    metadata = {cursor.string(): cursor.value(cursor.number("I")) for _ in range(key_count)}
    listed = [
        (cursor.string(), cursor.numbers("Q", cursor.number("I")), cursor.number("I"), cursor.number("Q"))
        for _ in range(tensor_count)
    ]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"general.alignment is {alignment!r:.20}")
    start = cursor.place + -cursor.place % alignment
    tensors = {name: Entry(path, start + offset, shape[::-1], kind) for name, shape, kind, offset in listed}
    if len(tensors) != tensor_count:
        raise ValueError("two of its tensors have one name")
    return Header((path,), metadata, tensors)


class _Cursor:
    """Reads the values that follow the magic number. Raises ValueError rather than pass the end."""

    def __init__(self, content: mmap.mmap) -> None:
        self._content, self.place = content, 4

    def _take(self, size: int) -> bytes:
        if size > len(self._content) - self.place:
            raise ValueError("its header runs past the end of the file")
        self.place += size
        return self._content[self.place - size : self.place]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        content = self._take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", content)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self) -> int:
        if (count := int.from_bytes(self._take(8), "little")) > len(self._content):
            raise ValueError("its header runs past the end of the file")
        return count

    def string(self) -> str:
        return self._take(self.count()).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            kind, count = self.number("I"), self.count()
            if kind in _NUMBERS:
                return list(self.numbers(_NUMBERS[kind], count))
            if kind == _STRING:
                return [self.string() for _ in range(count)]
        raise ValueError(f"its header has a value of the type {kind}, where llama.cpp takes none")
