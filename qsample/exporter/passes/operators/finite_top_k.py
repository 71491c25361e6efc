"""Keep -inf and NaN from a `TopK` whose ids are read.

ONNX Runtime 1.32's CUDA kernel pads a row with the lowest finite number. That outranks -inf, so a row with fewer than
K finite values gets the padding's ids, which are junk. NaN breaks its comparisons.
"""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from qsample.exporter.passes.editing import Builder, inputs, replace


def guard_top_k(model: ir.Model) -> None:
    """Give `TopK` only finite numbers, then look the values up by its ids so that they are the row's own."""
    found = [node for node in model.graph.all_nodes() if node.op_type == "TopK" and node.outputs[1].uses()]
    for node in found:
        assert node.graph is not None
        add, (row, count) = Builder(node.graph, node), inputs(node)
        floor = _above_padding(row.dtype or ir.DataType.FLOAT)  # the sampler's values have no type, and are float32
        finite = add("Where", add("Greater", row, floor), row, floor)
        attributes: dict[str, Any] = dict(node.attributes)
        _, ids = add.many("TopK", 2, finite, count, **attributes)
        values = add("GatherElements", row, ids, axis=node.attributes.get_int("axis", -1))
        replace(node.outputs[0], values)
        replace(node.outputs[1], ids)
        node.graph.remove(node, safe=True)


def _above_padding(dtype: ir.DataType) -> np.ndarray:
    lowest = np.asarray(ml_dtypes.finfo(dtype.numpy()).min)
    return np.nextafter(lowest, np.zeros_like(lowest))
