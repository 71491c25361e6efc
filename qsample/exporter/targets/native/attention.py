"""Attention as a native operation, which takes in the rotary embedding and the norms of the heads."""

from typing import Any

import onnx_ir as ir

from qsample.exporter.editing import attribute, columns_of, graph_input, made_by, size, to_rewrite
from qsample.exporter.passes.attention.parts import RING, Attended, put_in_place, take_apart
from qsample.exporter.targets.native.chains import add_operation, slot_operands
from qsample.nn.attention import CHUNKED, SEES_AHEAD
from qsample.nn.markers import NORM
from qsample.signature import IMAGE_REMAINING


def attend_natively(model: ir.Model) -> None:
    for add, node in to_rewrite(model, "Attention"):
        parts = take_apart(add, node, range(size(Attended.of(node).query, 3)))
        operands: dict[str, ir.Value | None] = slot_operands(model.graph)
        operands |= zip(("key_cache", "value_cache", "cos", "sin"), (*parts.caches, *parts.tables), strict=True)
        settings: dict[str, Any] = {"heads": parts.heads, "kv_heads": parts.kv_heads, "size": parts.width}
        settings |= {"scale": parts.scale, "softcap": parts.softcap, "window": parts.window}
        settings |= {"chunked": int(CHUNKED in node.metadata_props), "ring": int(RING in node.metadata_props)}
        operands["sinks"] = Attended.of(node).sinks
        if SEES_AHEAD in node.metadata_props:
            operands["remaining"] = graph_input(model.graph, IMAGE_REMAINING)
        for name, projection in zip(("query", "key", "value"), parts.projections, strict=False):
            flat, weight, epsilon = _before_head_norm(projection)
            operands[name], settings[f"{name}_at"] = columns_of(flat)
            if weight is not None:
                operands[f"{name}_norm"], settings[f"{name}_epsilon"] = weight, epsilon
        outputs = ("out", "key_cache_out", "value_cache_out")[: len(parts.projections)]
        put_in_place(add, node, *add_operation(add, "attention", operands, outputs, **settings))


def _before_head_norm(projection: ir.Value) -> tuple[ir.Value, ir.Value | None, float]:
    """The projection before each of its heads was normalized, with that RMSNorm's weight and epsilon if it has one."""
    normed, *_ = made_by(projection, "Reshape") or [projection]
    by_head, weight, *_ = made_by(normed, NORM) or [normed, normed]
    flat, *_ = made_by(by_head, "Reshape") or [by_head]
    has_each = normed is not projection and by_head is not normed and flat is not by_head
    if not has_each or attribute(normed, "centred") or flat.shape is None or len(flat.shape) != 3:
        return projection, None, 0
    return flat, weight, attribute(normed, "epsilon")
