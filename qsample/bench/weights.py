"""How many bytes of weights each contender's build reads in a step: every matrix, and no table that is only indexed."""

import json
import math
from pathlib import Path

from qsample.bundle import Bundle

_READERS = (
    "MatMul",
    "FusedMatMul",
    "MatMulNBits",
    "MatMulIntegerToFloat",
    "Gemm",
    "Transpose",
    "DequantizeLinear",
    "Cast",
)


def in_bundle(bundle: Path) -> int:
    return _in_onnx(Bundle(bundle).graph("onnxruntime"))


def in_genai(folder: Path) -> int:
    return _in_onnx(folder / "model.onnx")


def in_gguf(path: Path) -> int:
    import gguf

    sizes = {tensor.name: int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors}
    return sum(sizes.values()) - (sizes["token_embd.weight"] if "output.weight" in sizes else 0)


def in_checkpoint(folder: Path) -> int:
    """As float32."""
    sizes: dict[str, int] = {}
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        sizes |= {name: 4 * math.prod(entry["shape"]) for name, entry in header.items() if name != "__metadata__"}
    return sum(sizes.values()) - sizes.get("lm_head.weight", 0)  # an untied head is as large as the embedding


def _in_onnx(path: Path) -> int:
    import onnx_ir as ir

    graph = ir.load(path).graph
    nodes = ir.traversal.RecursiveGraphIterator(graph)
    read = {value for node in nodes if node.op_type in _READERS for value in node.inputs if value is not None}
    return sum(value.const_value.nbytes for value in read if value.const_value is not None)
