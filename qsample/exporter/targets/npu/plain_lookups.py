"""Store a quantized embedding table as its rounded floats, since Qualcomm's NPU has no `Gather` of bytes."""

import onnx_ir as ir

from qsample.exporter.editing import Builder, weight
from qsample.exporter.passes.weights.quantized import lazy, readers


def look_up_plainly(model: ir.Model) -> None:
    for node, _, matrix, _ in [reader for reader in readers(model) if reader.node.op_type == "Gather"]:
        rounded = weight(matrix)
        table = lazy(rounded.numpy, rounded.dtype, *rounded.shape.numpy())
        node.replace_input_with(0, Builder(model.graph).constant(table, f"{matrix.name}.table"))
