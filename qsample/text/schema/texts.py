"""Sets of strings, apart from how a string is spelled in a document."""

from dataclasses import dataclass

from qsample.text.schema.ranges import Ranges

EVERY_CHARACTER: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))


@dataclass(frozen=True)
class Character:
    ranges: Ranges


@dataclass(frozen=True)
class Words:
    words: tuple[str, ...]


@dataclass(frozen=True)
class Repeated:
    text: "Text"
    least: int = 0
    most: int | None = None


@dataclass(frozen=True)
class Joined:
    texts: tuple["Text", ...]


@dataclass(frozen=True)
class AnyOf:
    texts: tuple["Text", ...]


@dataclass(frozen=True)
class AllOf:
    texts: tuple["Text", ...]
    excluded: tuple["Text", ...] = ()


Text = Character | Words | Repeated | Joined | AnyOf | AllOf
ANY_CHARACTER = Character(EVERY_CHARACTER)
ANYTHING = Repeated(ANY_CHARACTER)


def containing(word: str) -> Text:
    return Joined((ANYTHING, Words((word,)), ANYTHING))
