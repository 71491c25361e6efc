"""Make a step's inner tensors outputs as it is loaded, so that its file has only the documented ones."""

from collections.abc import Sequence

_GRAPH, _OUTPUT, _NAME = 7, 12, 1  # fields of ONNX's ModelProto, GraphProto and ValueInfoProto


def with_outputs(model: bytes, names: Sequence[str]) -> bytes:
    """Append outputs of these `names` to a serialized model, without parsing it. Protobuf merges the two messages."""
    return model + _field(_GRAPH, b"".join(_field(_OUTPUT, _field(_NAME, name.encode())) for name in names))


def _field(number: int, content: bytes) -> bytes:
    head, size = [number << 3 | 2], len(content)
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + content
