"""Which function of the recorded module is running, for the names of nodes."""

import sys
from functools import cache
from types import FrameType

from qsample.nn import primitives

ENTRY_POINT = f"{__package__}.model"
PLUMBING = (f"{__package__}.", "torch.", primitives.__name__)


def current_scope() -> str:
    """The running function's name, such as `filters.cut`. `inspect.stack` is avoided, as it reads source files."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module == ENTRY_POINT:
            break
        if not module.startswith(PLUMBING):
            return _scope(module, frame.f_code.co_qualname)
        frame = frame.f_back
    return "outputs"


@cache
def _scope(module: str, function: str) -> str:
    named = [part for part in function.split(".") if not part.startswith("<")]  # not <locals> or <lambda>
    return ".".join([module.rpartition(".")[2], *named])
