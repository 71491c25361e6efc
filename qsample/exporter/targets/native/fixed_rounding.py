"""Replace the stock nodes whose last bit depends on where a value lies in its tensor, and so on the batch.

ONNX Runtime 1.32 takes the aligned middle of a tensor or a row in vectors, and rounds its two ends in another way.
"""

from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import attribute, constant, inputs, replace, to_rewrite
from qsample.exporter.targets.native.chains import add_operation
from qsample.kernels import GROUP


def take_logarithms_natively(model: ir.Model) -> None:
    for add, node in to_rewrite(model, "Log", "Softplus"):
        replace(node.outputs[0], *add_operation(add, node.op_type.lower(), {"x": inputs(node)[0]}))


def sum_in_one_order(model: ir.Model) -> None:
    """Sum rows natively. Rows of whole groups are all aligned alike, so they keep their stock node."""
    for add, node in to_rewrite(model, "ReduceSum", "ReduceMean"):
        x, *given = inputs(node)
        axes = constant(given[0]) if given else None
        if x.dtype != ir.DataType.FLOAT or x.shape is None or not axes or len(axes) > 1:
            continue
        axis, length = axes[0] % len(x.shape), x.shape[axes[0]]
        is_last = axis == len(x.shape) - 1
        if not isinstance(length, int) or length <= 2 or (is_last and length % GROUP == 0):
            continue
        if is_last:
            (total,) = add_operation(add, "sum", {"x": x})
        else:  # of the few experts that a token goes to
            total = reduce(partial(add, "Add"), add.many("Split", length, x, axis=axis, num_outputs=length))
        if node.op_type == "ReduceMean":
            total = add("Div", total, np.float32(length))
        replace(
            node.outputs[0], add("Squeeze", total, [axis]) if attribute(node.outputs[0], "keepdims") == 0 else total
        )
