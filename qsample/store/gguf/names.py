"""Which of a folder's or a repository's GGUF files a name means."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from qsample.errors import QsampleError

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|(^|[-_.])imatrix\.gguf$|^\.", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def split_name(name: str) -> tuple[str, str | None]:
    """Split `PLACE:TAG` or `OWNER/REPO/FILE.gguf` into the place and what picks a file there."""
    if found := re.fullmatch(r"(.{2,}):([\w.-]+)", name) or re.fullmatch(
        r"(\w[\w.-]*/[\w.-]+)/([^\\]+\.gguf)", name, re.IGNORECASE
    ):
        return found[1], found[2]
    return name, None


def parts_of(file: str) -> list[str]:
    """The names of all the files of a model, given any one of them."""
    if not (found := _PART.search(file)):
        return [file]
    return [_PART.sub(f"-{part:05}-of-{found[1]}", file) for part in range(1, max(1, int(found[1])) + 1)]


def stem(name: str) -> str:
    """A model's name without what marks a file or a part, and with no colon."""
    return re.sub(r"\.gguf$", "", _PART.sub("", name), flags=re.IGNORECASE).replace(":", "-")


def choose(place: str, files: Iterable[str], wanted: str | None) -> list[str]:
    """The files of the one model among `files` that `wanted` picks. With no `wanted` there may be none."""
    files = set(filter(is_gguf, files))
    models = sorted({parts_of(file)[0] for file in files if not _NOT_A_MODEL.search(PurePosixPath(file).name)})
    if wanted is None:
        matches = models
    elif is_gguf(wanted):
        matches = [wanted] if wanted in files else []
    else:  # Q4_K must not pick Q4_K_M, nor F16 pick BF16
        tag = re.compile(rf"(^|[-_./]){re.escape(wanted)}($|[-./])", re.IGNORECASE)
        matches = [file for file in models if tag.search(stem(file))]
    if len(matches) == 1:
        if missing := [part for part in parts_of(matches[0]) if part not in files]:
            raise QsampleError(f"{place} lacks {missing[0]}, which is a part of the model")
        return parts_of(matches[0])
    if not matches and wanted is None:
        return []
    if not matches:
        raise QsampleError(f"{place} has no GGUF file for {wanted!r:.80}. It has {', '.join(models) or 'none at all'}.")
    raise QsampleError(
        f"{place} has several GGUF files: {', '.join(matches)}. Name one, as in {place}/{matches[0]}, "
        f"or its type, as in {place}:Q4_0."
    )
