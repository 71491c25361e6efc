"""Keep tensors token by token, as markers and fused kernels want them.

torch puts channels before tokens for a convolution, and heads before tokens for attention. Each such swap of two axes
is moved past the nodes that do not care about it, and disappears if it then meets its reverse.
"""

from typing import Any

import onnx_ir as ir

from qsample.exporter.editing import SWAP_HEADS, Builder, attribute, constant, inputs, made_by, replace
from qsample.nn.markers import NORM

SWAP_CHANNELS = [0, 2, 1]


def keep_tokens_first(model: ir.Model) -> None:
    for node in list(model.graph):
        given = inputs(node)
        swap = _swap_of(given[0]) if given else None
        if swap is None or any(value.is_graph_output() or value.shape is None for value in node.outputs):
            continue
        add, kind, result = Builder(model.graph, node), node.op_type, node.outputs[0]
        operands: list[Any] = [made_by(each, "Transpose")[0] if _swap_of(each) == swap else each for each in given]
        settings: dict[str, Any] = dict(node.attributes)
        if _swap_of(result) == swap:
            replace(result, operands[0])
            continue
        if kind in ("Mul", "Concat") and any(_swap_of(each) != swap for each in given):
            continue
        if kind in ("Split", "Concat"):
            settings["axis"] = swap[attribute(result, "axis") or 0]
        elif kind == "Slice" and len(given) > 3 and len(axes := constant(given[3]) or []) == 1:
            operands[3] = [swap[axes[0]]]
        elif not (kind in ("Mul", "Cast") or (kind == NORM and swap == SWAP_HEADS)):
            continue
        moved = add.many(kind, len(node.outputs), *operands, domain=node.domain, **settings)
        for old, new in zip(node.outputs, moved, strict=True):
            new.type, new.shape = old.type, old.shape and ir.Shape([old.shape[axis] for axis in swap])
            replace(old, add("Transpose", new, perm=swap))


def _swap_of(value: ir.Value) -> list[int] | None:
    """The permutation by which `value` was made, if it is one of the two swaps."""
    permutation = attribute(value, "perm") if made_by(value, "Transpose") else None
    return permutation if permutation in (SWAP_CHANNELS, SWAP_HEADS) else None
