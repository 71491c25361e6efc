"""The marks that a model writes around its reasoning and calls, as patterns for a reader and as Lark for a grammar.

Both come from one list of atoms, so that they cannot disagree about where a call begins.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from qsample.bundle.reply_formats import ARGUMENTS, ID, NAME
from qsample.text.lark import escaped, literal

BLANKS = " \t\r\n"
ID_LENGTH = 9  # Mistral's templates refuse a call id of any other length
ID_PATTERN = f"[A-Za-z0-9]{{{ID_LENGTH}}}"
ANY_SPACE = r"[ \t\r\n]*"
MAY_SPACE, MUST_SPACE = "may space", "must space"
_FIRST_MARK = 0xD800  # a special token is read as a lone surrogate, which no decoded text holds
_MARK = re.compile("([\ud800-\udfff])")
_ATOM = re.compile(rf"{'|'.join(map(re.escape, (NAME, ID, ARGUMENTS)))}|[ \t\r\n]+|.", re.DOTALL)
_FOR_A_READER = {MAY_SPACE: ANY_SPACE, MUST_SPACE: r"[ \t\r\n]+", NAME: r"(?P<name>[\w.-]+)", ID: "[A-Za-z0-9]+"}

Atoms = tuple[str, ...]  # each is a character, a special token's mark, one of the two spaces, or a placeholder


class Markers:
    """The special tokens that a turn's formats use."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        longest_first = sorted(tokens, key=len, reverse=True)
        self._marks = {name: chr(_FIRST_MARK + index) for index, name in enumerate(longest_first)}
        self.marks = {tokens[name]: mark for name, mark in self._marks.items()}  # by the token's id
        self.tokens = {mark: tokens[name] for name, mark in self._marks.items()}  # by its mark

    def marked(self, text: str) -> str:
        for name, mark in self._marks.items():
            text = text.replace(name, mark)
        return text

    def unmarked(self, text: str, shows_names: bool) -> str:
        for name, mark in self._marks.items():
            text = text.replace(mark, name if shows_names else "")
        return text

    def has_token(self, text: str) -> bool:
        return self.marked(text) != text

    def exact(self, text: str) -> Atoms:
        return tuple(self.marked(text))

    def elastic(self, text: str, exact_start: str = "") -> Atoms:
        """Return atoms in which white space is optional, and may also stand around JSON's punctuation."""
        start = self.exact(exact_start.strip(BLANKS))
        found = [*start, *_ATOM.findall(self.marked(text.lstrip(BLANKS) if start else text)[len(start) :])]
        atoms = list(start)
        for at, atom in enumerate(found[len(start) :], len(start)):
            beside = [found[at - 1] if at else "", "".join(found[at + 1 : at + 2])]
            if atom[0] in BLANKS:
                atoms.append(MUST_SPACE if all(each.isalnum() or each in (NAME, ID) for each in beside) else MAY_SPACE)
            elif atom == ARGUMENTS or (atom in "{}[],:" and not any(map(str.isalnum, beside))):
                atoms += [MAY_SPACE, atom, MAY_SPACE]
            else:
                atoms.append(atom)
        return single_spaced(atoms)

    def expression(self, text: str) -> str:
        """Return the Lark for exactly this text."""
        pieces = _MARK.split(self.marked(text))
        return " ".join(f"<[{self.tokens[each]}]>" if each in self.tokens else literal(each) for each in pieces if each)

    def pieces(self, atoms: Atoms, space: str, name: str = "") -> list[str]:
        """Return the Lark for atoms: each special token, and one regular expression for all between two."""
        patterns = {MAY_SPACE: space, MUST_SPACE: rf"[ \t\r\n]{space}", NAME: name, ID: ID_PATTERN}
        pieces = []
        for are_tokens, run in groupby(atoms, self.tokens.__contains__):
            if are_tokens:
                pieces += [f"<[{self.tokens[atom]}]>" for atom in run]
            else:
                pieces.append(f"/{''.join(patterns[atom] if len(atom) > 1 else escaped(atom) for atom in run)}/")
        return pieces


def single_spaced(atoms: Sequence[str]) -> Atoms:
    return tuple(atom for at, atom in enumerate(atoms) if not (at and atom == atoms[at - 1] == MAY_SPACE))


def lead_of(atoms: Atoms) -> Atoms:
    """Return what a call begins with, whichever tool it is for."""
    return until(atoms, NAME, ID, ARGUMENTS)


def until(atoms: Atoms, *placeholders: str) -> Atoms:
    """Return the atoms before the first of these placeholders, less any space at their end."""
    before = atoms[: next((at for at, atom in enumerate(atoms) if atom in placeholders), len(atoms))]
    return before[:-1] if before[-1:] == (MAY_SPACE,) else before


class Sign(NamedTuple):
    """What a reader looks for."""

    whole: re.Pattern[str]
    begun: re.Pattern[str]  # also matches a beginning of it at the end of the text


@lru_cache(256)
def sign_of(atoms: Atoms) -> Sign:
    patterns = [_FOR_A_READER.get(atom) or re.escape(atom) for atom in atoms]
    return Sign(
        *(re.compile("".join(form.format(each) for each in patterns), re.ASCII) for form in ("{}", r"(?:{}|\Z)"))
    )


def cut_at(text: str, signs: Sequence[Sign], is_last: bool) -> tuple[str, str, Sign | None]:
    """Return the text that certainly precedes every sign, less the space at its end, the rest, and the sign found."""
    if found := _earliest((sign.whole.search(text), sign) for sign in signs):
        return text[: found[0]].rstrip(BLANKS), text[found[0] :], found[1]
    begun = None if is_last else _earliest((sign.begun.search(text), sign) for sign in signs)
    taken = text[: begun[0]].rstrip(BLANKS) if begun else text
    return taken, text[len(taken) :], None


def _earliest(matches: Iterable[tuple[re.Match[str] | None, Sign]]) -> tuple[int, Sign] | None:
    return min(((match.start(), sign) for match, sign in matches if match), key=lambda each: each[0], default=None)
