"""Attention as a step of the native kernels, with the rotation and the heads' norms where they can be seen."""

from typing import Any

import onnx_ir as ir

from qsample.exporter.passes.attention_parts import RING, Attended, Dismantler
from qsample.exporter.passes.chains import add_step, columns_of
from qsample.exporter.passes.editing import Builder, attribute, made_by, nodes, prune
from qsample.exporter.passes.norms import RMS_NORM
from qsample.nn.attention import CHUNKED


def attend_natively(model: ir.Model) -> int:
    graph, dismantler = model.graph, Dismantler(model)
    given = {value.name: value for value in graph.inputs}
    found = nodes(graph, "Attention")
    for node in found:
        parts = dismantler.take_apart(node, rotates=True)
        operands: dict[str, ir.Value | None] = {name: given[name] for name in ("start_position", "num_tokens")}
        operands |= zip(("key_cache", "value_cache", "cos", "sin"), (*parts.caches, *parts.tables), strict=True)
        settings: dict[str, Any] = {"heads": parts.heads, "kv_heads": parts.kv_heads, "size": parts.width}
        settings |= {"scale": parts.scale, "softcap": parts.softcap, "window": parts.window}
        settings |= {"chunked": int(CHUNKED in node.metadata_props), "ring": int(RING in node.metadata_props)}
        operands["sinks"] = Attended.of(node).sinks
        for name, projection in zip(("query", "key", "value"), parts.projections, strict=False):
            flat, weight, epsilon = _before_head_norm(projection)
            operands[name], settings[f"{name}_at"] = columns_of(flat)
            if weight is not None:
                operands[f"{name}_norm"], settings[f"{name}_epsilon"] = weight, epsilon
        outputs = ("out", "key_cache_out", "value_cache_out")[: len(parts.projections)]
        dismantler.put_in_place(node, *add_step(Builder(graph, node), "attention", operands, outputs, **settings))
    prune(model)
    return len(found)


def _before_head_norm(projection: ir.Value) -> tuple[ir.Value, ir.Value | None, float]:
    """With the norm's weight and epsilon, if there is one."""
    normed, *_ = made_by(projection, "Reshape") or [projection]
    by_head, weight, *_ = made_by(normed, RMS_NORM) or [normed, normed]
    flat, *_ = made_by(by_head, "Reshape") or [by_head]
    has_each = normed is not projection and by_head is not normed and flat is not by_head
    if not has_each or flat.shape is None or len(flat.shape) != 3:
        return projection, None, 0
    return flat, weight, attribute(normed, "epsilon")
