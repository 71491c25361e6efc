"""Keep -inf and NaN from a `TopK` whose ids are read.

ONNX Runtime 1.32's CUDA kernel pads a row with the lowest finite number. That outranks -inf, so a row with fewer than
K finite values gets the padding's ids, which are junk. NaN breaks its comparisons.
"""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import inputs, replace_node, to_rewrite


def guard_top_k(model: ir.Model) -> None:
    """Give `TopK` only finite numbers, then look the values up by its ids so that they are the row's own."""
    for add, node in to_rewrite(model, "TopK"):
        if not node.outputs[1].uses():
            continue
        row, count = inputs(node)
        floor = _above_padding(row.dtype or ir.DataType.FLOAT)  # the sampler's values have no type, and are float32
        finite = add("Where", add("Greater", row, floor), row, floor)
        _, ids = add.many("TopK", 2, finite, count, domain=node.domain, **node.attributes)
        values = add("GatherElements", row, ids, axis=node.attributes.get_int("axis", -1))
        replace_node(node, values, ids)


def _above_padding(dtype: ir.DataType) -> np.ndarray:
    lowest = np.asarray(ml_dtypes.finfo(dtype.numpy()).min)
    return np.nextafter(lowest, np.zeros_like(lowest))
