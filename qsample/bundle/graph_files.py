"""The files that an ONNX graph would have a runtime open, read from protobuf's wire format so as not to need onnx."""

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
_VARINT, _BYTES, _FIXED = 0, 2, {1: 8, 5: 4}
_LOCATION = b"location"
_COMPILED = b"EPContext"  # ONNX Runtime's operator that loads a compiled engine, from any path or from itself


def external_files(graph: Path) -> set[str]:
    """Every external data location, as it is written. ValueError if the file is not a plain ONNX graph."""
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
