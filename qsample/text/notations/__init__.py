"""The ways to write a call's arguments. Each notation gives their grammar, writes them, and reads them as JSON."""

from qsample.bundle.reply_formats import CallSyntax
from qsample.text.markup import Markers
from qsample.text.notations.plain import Json
from qsample.text.notations.python import Python
from qsample.text.notations.quoted import Quoted
from qsample.text.notations.xml import Xml


def notation_of(syntax: CallSyntax, markers: Markers) -> Json:
    if syntax.quote:
        return Quoted(syntax.quote, markers)
    return {"json": Json, "python": Python, "xml": Xml}[syntax.notation]()
