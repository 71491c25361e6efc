"""A step's inner tensors as outputs. They are added when it is loaded, so that its file has the released ones only."""

from collections.abc import Mapping, Sequence

from qsample.bundle import Runnable
from qsample.bundle.manifest import SCORE, STEP
from qsample.signature import TARGET_IDS, Port

_GRAPH, _OUTPUT, _NAME = 7, 12, 1  # fields of ONNX's ModelProto, GraphProto and ValueInfoProto


def read_by_scorer(graphs: Mapping[str, Runnable]) -> list[Port]:
    """The tensors that the scoring graph takes from inside the step."""
    if SCORE not in graphs:
        return []
    known = {TARGET_IDS, *(port.name for port in graphs[STEP].signature.outputs)}
    return [port for port in graphs[SCORE].signature.inputs if port.name not in known]


def with_outputs(model: bytes, names: Sequence[str]) -> bytes:
    """Protobuf merges concatenated messages."""
    return model + _field(_GRAPH, b"".join(_field(_OUTPUT, _field(_NAME, name.encode())) for name in names))


def _field(number: int, content: bytes) -> bytes:
    head, size = [number << 3 | 2], len(content)
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + content
