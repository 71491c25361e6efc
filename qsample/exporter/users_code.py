"""Errors in a user's own torch code, as one line that names the place in that code."""

import io
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from itertools import dropwhile, takewhile
from pathlib import Path
from types import FrameType
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from qsample.errors import QsampleError, first_line
from qsample.exporter.trace import quiet

_LIBRARY = re.compile(r"[/\\](?:site|dist)-packages[/\\](?:torch|onnx\w*|sympy|numpy|transformers)[/\\]")
_OURS = str(Path(__file__).parents[1] / "_")[:-1]


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


def innermost(places: Iterable[tuple[str, int | None]]) -> Place | None:
    """The last of a stack's places that is in the user's code."""
    theirs = [Place(file, line or 0) for file, line in places if _is_theirs(file)]
    return theirs[-1] if theirs else None


def running_frame() -> FrameType | None:
    """The innermost frame of the user's code that is running now, if qsample has called any."""

    def is_ours(frame: FrameType) -> bool:
        return frame.f_code.co_filename.startswith(_OURS)

    outwards = dropwhile(is_ours, (frame for frame, _ in traceback.walk_stack(sys._getframe(1))))
    called = takewhile(lambda frame: not is_ours(frame), outwards)
    return next((frame for frame in called if _is_theirs(frame.f_code.co_filename)), None)


def places_in(stack_trace: str) -> list[tuple[str, int]]:
    return [(file, int(line)) for file, line in re.findall(r'File "([^"]+)", line (\d+)', stack_trace)]


@contextmanager
def explained(what: str, field: str | None = None) -> Iterator[None]:
    """Turn whatever is raised into one line, which ends with the last line of the user's code that it names."""
    try:
        yield
    except Exception as error:
        cause, notes = error, str(error)
        while isinstance(cause, torch.onnx.OnnxExporterError) and isinstance(cause.__cause__, Exception):
            cause, notes = cause.__cause__, notes + _of_its_node(cause) + str(cause.__cause__)
        places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(cause.__traceback__)]
        if isinstance(cause, SyntaxError) and cause.filename:
            places.append((cause.filename, cause.lineno))
        place = innermost([*places, *places_in(notes), *_freezing_places(cause)])
        raise QsampleError(f"{what}: {_reason(cause):.300}{f' ({place})' if place else ''}", field=field) from error


@contextmanager
def exporting(what: str, field: str | None = None) -> Iterator[None]:
    """Like `explained`, and without the graphs and warnings that torch prints when it fails."""
    # torch 2.13 would put a frozen size down to its own code, if that is what the user's line called.
    blaming = patch.object(ShapeEnv, "_get_user_frame", lambda _: running_frame() or sys._getframe(1), create=True)
    with explained(what, field), quiet(), redirect_stderr(io.StringIO()), blaming:
        yield


def _is_theirs(file: str) -> bool:
    is_pythons = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return not (is_pythons or file.startswith((_OURS, "<frozen", "<eval")) or _LIBRARY.search(file))


def _reason(cause: Exception) -> str:
    if frozen := re.search(r"marked (.+?) as dynamic but your code specialized it to be a constant .(\d+)", str(cause)):
        return f"its code froze {frozen[1]} at {frozen[2]}, as int() of a size or a Python loop over it does"
    if type(cause).__name__ == "GuardOnDataDependentSymNode":
        return (
            "Python needs a tensor's value here, which a graph has only when it runs. In place of `if`, use torch.where"
        )
    if missing := re.search(r"No ONNX function found for <OpOverload\(op='\w+\.(\w+)", str(cause)):
        return f"ONNX has no operator for {missing[1]}"
    return first_line(cause)


def _locals_named(error: Exception, name: str) -> list[object]:
    return [frame.f_locals[name] for frame, _ in traceback.walk_tb(error.__traceback__) if name in frame.f_locals]


def _of_its_node(error: Exception) -> str:
    """The stack trace of the call that torch 2.13 could not translate, which its error leaves out."""
    nodes = [node for node in _locals_named(error, "node") if isinstance(node, torch.fx.Node)]
    return (nodes[-1].stack_trace or "") if nodes else ""


def _freezing_places(error: Exception) -> list[tuple[str, int | None]]:
    """The lines that made a size a constant. torch 2.13 notes them in the tracer's state, and not in its error."""
    state = getattr(next(filter(None, _locals_named(error, "fake_mode")), None), "shape_env", None)
    noted = getattr(state, "replacements_slocs", {}).items()
    frames = [place.framework_loc for size, place in noted if state and state.replacements[size].is_number]
    return [(frame.filename, frame.lineno) for frame in frames if isinstance(frame, traceback.FrameSummary)]
