"""Whether the base that an adapter names is the model of a bundle, as far as two names can show it.

Shapes cannot tell a base model from its Instruct version. Names can, once the owner is left off, since a mirror has
another, and so is whatever describes only a quantized copy.
"""

import os
import re
from enum import Enum, auto

_IN_THE_HUBS_CACHE = re.compile(r"models--([^/\\]+?)--([^/\\]+)[/\\]snapshots[/\\]")
_OF_A_COPY = re.compile(
    r"(?<![a-z0-9])(i?q[1-8](_[01klmsx]+|_nl)*|w[48]a(4|8|16)|(int|fp|bf|f|nf|nvfp|mxfp)(4|8|16|32)|[2-8][-_]?bits?|g(32|64|128)"
    r"|gguf|gptq|awq|bnb|ud|i1|imat|kv|quantized|dynamic|unsloth|meta|hf|qsample)(?![a-z0-9])"
)


class Likeness(Enum):
    SAME = auto()
    OTHER = auto()
    UNKNOWN = auto()  # one name is missing, or is that of a folder which says nothing


def likeness(first: str | None, second: str | None) -> Likeness:
    """Each is a hub id or a path. A folder may have any name, so it counts only if it begins as the other name does."""
    words = [_words(name or "") for name in (first, second)]
    if not (first and second and all(words)):
        return Likeness.UNKNOWN
    if _spellings(first) & _spellings(second):
        return Likeness.SAME
    are_known = (_is_hub_id(first) and _is_hub_id(second)) or words[0][0] == words[1][0]
    return Likeness.OTHER if are_known else Likeness.UNKNOWN


def _spellings(name: str) -> set[str]:
    """A name's words as one string, also after its owner's, which some copies put first."""
    own = "".join(_words(name))
    return {own, "".join(_words(name.partition("/")[0])) + own} if _is_hub_id(name) else {own}


def _is_hub_id(name: str) -> bool:
    is_spelled_so = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(/[\w.-]+\.gguf|:[\w.-]+)?", name) and not os.path.isdir(name)
    return bool(is_spelled_so or _IN_THE_HUBS_CACHE.search(name))


def _words(name: str) -> list[str]:
    """The runs of letters and of digits in a model's own name."""
    if cached := _IN_THE_HUBS_CACHE.search(name):
        name = cached[2]
    elif _is_hub_id(name):
        name = name.split("/")[1].partition(":")[0]
    last = re.split(r"[/\\]", name.rstrip("/\\"))[-1].lower()
    return re.findall(r"[a-z]+|[0-9]+(?:\.[0-9]+)?", _OF_A_COPY.sub("", last))
