"""Leave out the white space around a JSON document, which its mask admits and which is no part of it."""

from qsample.text.markup import BLANKS


class Trimmer:
    def __init__(self) -> None:
        self._has_begun = False
        self._held = ""

    def feed(self, text: str, is_cut_short: bool) -> str:
        """Return the text so far, less the space at its end, unless that is inside a document that was cut short."""
        text = self._held + text if self._has_begun else text.lstrip(BLANKS)
        taken = text if is_cut_short else text.rstrip(BLANKS)
        self._has_begun, self._held = self._has_begun or bool(text), text[len(taken) :]
        return taken
