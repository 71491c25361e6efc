"""Read one whole tool call."""

from collections.abc import Mapping

from qsample.bundle.reply_formats import ARGUMENTS, CallSyntax
from qsample.text.markup import MAY_SPACE, Markers, sign_of
from qsample.text.notations import notation_of
from qsample.text.notations.plain import Kinds


class CallPattern:
    def __init__(self, syntax: CallSyntax, lead: str, markers: Markers) -> None:
        """The pattern of a call that follows `lead`."""
        atoms = markers.elastic(lead + syntax.call)
        at = atoms.index(ARGUMENTS)
        self._before, self._after = sign_of((MAY_SPACE, *atoms[:at])).whole, sign_of(atoms[at + 1 :]).whole
        self._last = next((atom for atom in reversed(atoms[at + 1 :]) if atom != MAY_SPACE), "")
        self._notation = notation_of(syntax, markers)

    def may_end_in(self, text: str) -> bool:
        """Whether new text could complete a call. To read a long call again at each token would hold up the batch."""
        return len(self._last) != 1 or self._last in text

    def read(self, text: str, start: int, kinds: Mapping[str, Kinds]) -> tuple[str, str, int] | None:
        """Return the name of the call at `start`, its arguments as JSON, and where it ends."""
        if not (before := self._before.match(text, start)):
            return None
        name = before.groupdict().get("name")
        arguments = self._notation.read(text, before.end(), kinds.get(name or "", {}))
        if not arguments or not (after := self._after.match(text, arguments[1])):
            return None
        return name or after["name"], arguments[0], after.end()
