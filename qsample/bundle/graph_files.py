"""List an ONNX graph's external files and input shapes from protobuf's wire format, so that onnx is not needed."""

import mmap
from collections.abc import Iterator
from pathlib import Path

# From onnx.proto: for each message, the fields through which a tensor can be reached.
_CHILDREN: dict[str, dict[int, str]] = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {4: "operator", 5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "entry"},
}
_KEY, _VALUE = 1, 2
_INPUTS = (7, 11)  # from a model: its graph, and that graph's inputs
_AXES = (2, 1, 2, 1)  # from an input: its type, the tensor's type, its shape, and that shape's axes
_NAME, _SIZE_TAG = 1, b"\x08"  # an input's name, and the byte that begins an axis of fixed size
_VARINT, _BYTES, _FIXED = 0, 2, {1: 8, 5: 4}
_LOCATION = b"location"
_COMPILED = b"EPContext"  # ONNX Runtime's operator that loads a compiled engine, from any path or from itself


def external_files(graph: Path) -> set[str]:
    """Every external data location that a graph names. Raises ValueError if the file is not a plain ONNX graph."""
    found: set[str] = set()
    with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if graph.suffix != ".onnx" or data[4:8] == b"ORTM":  # runtimes would read it as another format
            raise ValueError("it is not an ONNX file")
        pending = [("model", 0, len(data))]
        while pending:
            kind, start, end = pending.pop()
            if kind == "operator":
                if data[start:end] == _COMPILED:
                    raise ValueError("it holds compiled code, in an EPContext node")
            elif kind == "entry":
                pairs = [(number, data[first:last]) for number, first, last in _fields(data, start, end)]
                if (_KEY, _LOCATION) in pairs:
                    found |= {text.decode() for number, text in pairs if number == _VALUE}
            # A string is stored whole, so a message without these bytes has nothing of interest. That is most nodes.
            elif data.find(_LOCATION, start, end) >= 0 or data.find(_COMPILED, start, end) >= 0:
                children = _CHILDREN[kind]
                pending += [(children[n], first, last) for n, first, last in _fields(data, start, end) if n in children]
    return found


def input_shapes(graph: Path) -> dict[str, tuple[int | None, ...]]:
    """The shape of each of a graph's inputs, with None for a dynamic axis. Raises ValueError if it is malformed."""
    shapes = {}
    with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for start, end in _along(data, 0, len(data), _INPUTS):
            name = b"".join(data[first:last] for first, last in _along(data, start, end, (_NAME,)))
            shapes[name.decode()] = tuple(
                _varint(data, first + 1, last)[0] if data[first:last].startswith(_SIZE_TAG) else None
                for first, last in _along(data, start, end, _AXES)
            )
    return shapes


def _along(data: mmap.mmap, start: int, end: int, path: tuple[int, ...]) -> list[tuple[int, int]]:
    """The start and end of each field that these field numbers lead to, one within the other."""
    spans = [(start, end)]
    for wanted in path:
        spans = [(first, last) for span in spans for number, first, last in _fields(data, *span) if number == wanted]
    return spans


def _fields(data: mmap.mmap, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The number, start and end of each field that is a string or a message."""
    while at < end:
        tag, at = _varint(data, at, end)
        wire = tag & 7
        if tag >> 32 or wire not in (_VARINT, _BYTES, *_FIXED):  # parsers disagree on what these mean
            raise ValueError("it has a malformed field")
        if wire in _FIXED:
            at += _FIXED[wire]
            continue
        value, at = _varint(data, at, end)
        if wire == _BYTES:
            if at + value > end:
                raise ValueError("it is cut short")
            yield tag >> 3, at, at + value
            at += value


def _varint(data: mmap.mmap, start: int, end: int) -> tuple[int, int]:
    value = 0
    for at in range(start, min(start + 10, end)):
        value |= (data[at] & 0x7F) << 7 * (at - start)
        if data[at] < 0x80:
            return value, at + 1
    raise ValueError("it has a malformed number")
