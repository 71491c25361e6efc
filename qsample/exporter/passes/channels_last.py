"""Undo the transpositions around a hybrid's convolution: torch wants channels before tokens, and nothing here does."""

from typing import Any

import onnx_ir as ir

from qsample.exporter.passes.editing import Builder, attribute, constant, inputs, made_by, nodes, prune, replace
from qsample.nn.recurrence import CONVOLVE

SWAP = [0, 2, 1]


def keep_channels_last(model: ir.Model) -> int:
    """Moves each swap past what only cuts or multiplies its result, until two meet. Counts the pairs."""
    count = 0
    for node in list(model.graph) if nodes(model.graph, CONVOLVE) else ():
        add, result, given = Builder(model.graph, node), node.outputs[0], inputs(node)
        sources = [made_by(value, "Transpose")[0] for value in given if _is_swap(value)]
        if not sources or not _is_swap(given[0]):
            continue
        if _is_swap(result):
            replace(result, sources[0])
            count += 1
        elif node.op_type == "Mul" and len(sources) == 2:
            _swap_after(add, result, add("Mul", *sources))
        elif node.op_type == "Split" and attribute(result, "axis") in (1, -2):
            settings: dict[str, Any] = {name: each.value for name, each in node.attributes.items()} | {"axis": -1}
            pieces = add.many("Split", len(node.outputs), *sources, *given[1:], **settings)
            for old, new in zip(node.outputs, pieces, strict=True):
                _swap_after(add, old, new)
        elif node.op_type == "Slice" and len(given) > 3 and constant(given[3]) in ([1], [-2]):
            _swap_after(add, result, add("Slice", *sources, *given[1:3], [-1], *given[4:]))
    prune(model)
    return count


def _is_swap(value: ir.Value) -> bool:
    return bool(made_by(value, "Transpose")) and attribute(value, "perm") == SWAP


def _swap_after(add: Builder, old: ir.Value, unswapped: ir.Value) -> None:
    unswapped.type, unswapped.shape = old.type, old.shape and ir.Shape([old.shape[axis] for axis in SWAP])
    replace(old, add("Transpose", unswapped, perm=SWAP))
