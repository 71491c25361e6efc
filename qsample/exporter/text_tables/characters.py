"""Ask `tokenizers` which characters belong to a class, so that no table depends on another library's Unicode version.

A set of characters is a sorted tuple of the code points at which membership changes, beginning with a member.
"""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from qsample.exporter.text_tables.packing import NotCovered

Characters = tuple[int, ...]

END = 0x110000
LAST_ASKED = 0x3FFFF  # above it, each stretch of unassigned or private characters is judged by its first
_MOST_CLASSES = 256


@cache
def _asked() -> tuple[np.ndarray, str]:
    """The code points that are tried, and their text. Each stands for all those up to the next."""
    plane_ends = [plane + low for plane in range(0x40000, END, 0x10000) for low in (0, 0xFFFE)]
    points = np.r_[0:0xD800, 0xE000 : LAST_ASKED + 1, sorted({*plane_ends, *range(0xE0000, 0xE1001)}), END]
    return points, points[:-1].astype("<u4").tobytes().decode("utf-32-le")


def _between(spans: Iterable[tuple[int, int]]) -> Characters:
    """The characters that lie outside some spans of the asked text."""
    points = _asked()[0].tolist()
    edges = {0, END}
    for span in spans:
        edges ^= {points[at] for at in span}
    return tuple(sorted(edges))


def only(character: str) -> Characters:
    return ord(character), ord(character) + 1


@cache
def matching(atom: str) -> Characters:
    """The characters that match a pattern of one character, such as `\\p{L}`."""
    points, text = _asked()
    others = normalizers.Replace(Regex(f"(?:{atom})+"), "").normalize_str(text)
    is_member = np.isin(points[:-1], np.frombuffer(others.encode("utf-32-le"), "<u4"), invert=True)
    return tuple(points[np.flatnonzero(np.diff(is_member, prepend=False, append=False))].tolist())


@cache
def punctuation() -> Characters:
    return _between(span for _, span in pre_tokenizers.Punctuation("removed").pre_tokenize_str(_asked()[1]))


@cache
def digits() -> Characters:
    runs = pre_tokenizers.Digits(individual_digits=False).pre_tokenize_str(_asked()[1])
    return _between(span for _, span in runs[::2])


@cache
def word_characters() -> Characters:
    """The characters beside which a `single_word` token is not recognised."""
    core = Tokenizer(models.WordLevel({"other": 0}, "other"))
    core.add_tokens([AddedToken("<?>", single_word=True, normalized=False)])
    found = core.encode("".join(f"{character}<?> " for character in _asked()[1]))
    starts = (start // 5 for token, (start, _) in zip(found.ids, found.offsets, strict=True) if token)
    return _between((at, at + 1) for at in starts)


@cache
def normalizable(is_compatibility: bool) -> Characters:
    """The characters that normalization may decompose, reorder or compose. It leaves all others alone."""
    form = normalizers.NFKD() if is_compatibility else normalizers.NFD()
    # Every other combining mark moves in front of U+0345.
    samples = ["\u0345" + character for character in _asked()[1][1:]]
    results = form.normalize_str("\0".join(samples)).split("\0")
    changed = (sample + result for sample, result in zip(samples, results, strict=True) if sample != result)
    edges: set[int] = set()
    for character in set("".join(changed)):
        edges ^= set(only(character))
    return tuple(sorted(edges))


def classes_of(sets: Sequence[Characters]) -> tuple[np.ndarray, list[list[int]]]:
    """Divide all characters into the classes that no set tells apart.

    Returns rows of a first code point and the class that begins there, and the classes of each set.
    """
    starts = np.array(sorted({0, *(edge for each in sets for edge in each if edge < END)}))
    inside = np.stack([np.searchsorted(each, starts, "right") % 2 for each in sets], axis=1)
    kinds, classes = np.unique(inside, axis=0, return_inverse=True)
    if len(kinds) > _MOST_CLASSES:
        raise NotCovered(f"a pattern tells over {_MOST_CLASSES} classes of characters apart")
    return np.stack([starts, classes.ravel()], axis=1), [np.flatnonzero(each).tolist() for each in kinds.T]


def as_rows(characters: Characters) -> list[tuple[int, int]]:
    """One set in the form of `classes_of`, where its members have class 1."""
    return [(0, 0), *((edge, 1 - at % 2) for at, edge in enumerate(characters))]
