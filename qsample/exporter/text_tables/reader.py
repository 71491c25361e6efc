"""Apply a tokenizer's table as the C library does, so that an export can check it with no compiler at hand."""

import bisect
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

from qsample.exporter.text_tables.packing import Array, Json, NotCovered, rows_of
from qsample.exporter.text_tables.steps import SINGLE_WORD, STRIPS_LEFT, STRIPS_RIGHT
from qsample.exporter.text_tables.vocabulary import IS_FALLBACK, IS_KNOWN, IS_SPECIAL
from qsample.text.spelling import BYTE_OF_CHARACTER

_CHARACTER_OF_BYTE = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}
_SPACES = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


class Reader:
    def __init__(self, table: Json, data: bytes) -> None:
        self._table, self._data, self._model = table, data, table["model"]
        self._lexicon, self._classifier = cache(self._read_lexicon), cache(self._read_classes)
        self._finder = cache(self._make_finder)
        self._pieces = {text: token for text, (token, _) in self._lexicon(self._model["pieces"]).items()}
        self._merges = rows_of(data, self._model.get("merges", (0, 0)), 4)
        self._merged_pairs = self._merges[:, 0].astype(np.int64) << 32 | self._merges[:, 1]
        self._merge = cache(self._find_merge)

    def encode(self, text: str) -> list[int]:
        return [*self._table["before"], *self._run(self._table["steps"], text, True), *self._table["after"]]

    def decode(self, ids: Sequence[int]) -> str:
        tokens, first = (rows_of(self._data, self._table[key], 3) for key in ("tokens", "first_tokens"))
        shown = [each for each in ids if each < len(tokens) and tokens[each, 2] & (IS_KNOWN | IS_SPECIAL) == IS_KNOWN]
        rows, text = first[shown[:1]].tolist() + tokens[shown[1:]].tolist(), ""
        for is_fallback, run in itertools.groupby(rows, lambda row: row[2] & IS_FALLBACK):
            data = b"".join(self._data[offset : offset + length] for offset, length, _ in run)
            decoded = data.decode(errors="replace")
            text += "\ufffd" * len(data) if is_fallback and decoded.encode() != data else decoded
        return text[min(len(text) - len(text.lstrip(" ")), self._table["stripped_spaces"]) :]

    def _run(self, steps: list[Json], text: str, is_first: bool) -> Iterator[int]:
        if text and not steps and self._model["kind"] == "words":
            yield self._pieces.get(text, self._model["unknown"])
        elif text and not steps:
            yield from self._unigram(text) if self._model["kind"] == "unigram" else self._pairs(text)
        elif text and steps[0]["kind"] in ("added", "split"):
            for each in (self._added if steps[0]["kind"] == "added" else self._split)(steps[0], text):
                if isinstance(each, int):
                    yield each
                else:
                    yield from self._run(steps[1:], text[each], is_first and not each.start)
        elif text:
            yield from self._run(steps[1:], self._rewritten(steps[0], text, is_first), is_first)

    def _rewritten(self, step: Json, text: str, is_first: bool) -> str:
        if step["kind"] == "bytes":
            return text.encode().decode("latin-1").translate(_CHARACTER_OF_BYTE)
        if step["kind"] == "replace":
            return text.replace(step["old"], step["text"])
        if step["kind"] == "normalize":
            runs = ((kind, "".join(run)) for kind, run in itertools.groupby(text, self._classifier(step["classes"])))
            return "".join(unicodedata.normalize(step["form"], run) if kind else run for kind, run in runs)
        is_there = step.get("unless_there") and text.startswith(step["text"])
        return text if is_there or (step.get("only_first") and not is_first) else step["text"] + text

    def _added(self, step: Json, text: str) -> Iterator[int | slice]:
        is_word, done = self._classifier(step["classes"]), 0
        for found in self._finder(step["tokens"]).finditer(text):
            (token, flags), (start, end) = self._lexicon(step["tokens"])[found[0]], found.span()
            if not (flags & SINGLE_WORD and any(map(is_word, text[start - 1 : start] + text[end : end + 1]))):
                yield slice(done, len(text[:start].rstrip(_SPACES)) if flags & STRIPS_LEFT else start)
                yield token
                done = len(text) - len(text[end:].lstrip(_SPACES)) if flags & STRIPS_RIGHT else end
        yield slice(done, None)

    def _split(self, step: Json, text: str) -> Iterator[slice]:
        classes, start, end, previous = bytes(map(self._classifier(step["classes"]), text)), 0, 0, 0
        for at, part in enumerate(re.split(f"({step['pattern']})".encode(), classes)):
            if at % 2 and not part:
                raise NotCovered("its pattern matches an empty text")
            if part:
                if not step["joins"] >> 2 * previous + at % 2 & 1:
                    yield slice(start, end)
                    start = end
                end, previous = end + len(part), at % 2
                start = end if step["drops"] >> previous & 1 else start
        yield slice(start, end)

    def _pairs(self, word: str) -> list[int]:
        if self._model["takes_whole_words"] and word in self._pieces:
            return [self._pieces[word]]
        ids: list[int] = []
        waiting: list[int] = []  # an unknown token, which bytes overtake
        for character in word:
            if character in self._pieces:
                ids, waiting = [*ids, *waiting, self._pieces[character]], []
            elif as_bytes := self._as_bytes(character):
                ids += as_bytes
            elif self._model["unknown"] is not None:
                ids, waiting = ids if self._model["fuses_unknown"] else ids + waiting, [self._model["unknown"]]
        ids += waiting
        while found := [(x[0], at, x[1]) for at, x in enumerate(map(self._merge, ids, ids[1:])) if x]:
            _, at, merged = min(found)
            ids[at : at + 2] = [merged]
        return ids

    def _find_merge(self, left: int, right: int) -> list[int]:
        """The rank and the result, if the two merge."""
        at = np.searchsorted(self._merged_pairs, left << 32 | right)
        row = self._merges[at : at + 1].ravel().tolist()
        return list(row[2:]) if row[:2] == [left, right] else []

    def _unigram(self, word: str) -> Iterator[int]:
        scores, unknown = rows_of(self._data, self._model["scores"], 1, "<f8")[:, 0], self._model["unknown"]
        best: dict[int, tuple[float, list[str]]] = {0: (0.0, [])}  # by the length of the word's beginning
        for start, end in itertools.combinations(range(len(word) + 1), 2):
            if (piece := word[start:end]) in self._pieces or len(piece) == 1:
                score = best[start][0] + scores[self._pieces.get(piece, -1)]
                if end not in best or score > best[end][0]:
                    best[end] = score, [*best[start][1], piece]
        for is_unknown, run in itertools.groupby(best[len(word)][1], lambda x: self._pieces.get(x, unknown) == unknown):
            for piece in ["".join(run)] if is_unknown else run:
                yield from [self._pieces[piece]] if piece in self._pieces else self._as_bytes(piece) or [unknown]

    def _as_bytes(self, text: str) -> list[int]:
        names = [f"<0x{byte:02X}>" for byte in text.encode()]
        has_all = self._model["falls_back"] and all(name in self._pieces for name in names)
        return [self._pieces[name] for name in names] if has_all else []

    def _read_lexicon(self, array: Array) -> dict[str, tuple[int, int]]:
        rows = zip(*rows_of(self._data, array, 4).T.tolist(), strict=True)
        return {self._data[offset : offset + size].decode(): (token, flags) for offset, size, token, flags in rows}

    def _make_finder(self, array: Array) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self._lexicon(array), key=len, reverse=True))) or "(?!)")

    def _read_classes(self, array: Array) -> Callable[[str], int]:
        starts, classes = rows_of(self._data, array, 2).T.tolist()
        return lambda character: classes[bisect.bisect_right(starts, ord(character)) - 1]
