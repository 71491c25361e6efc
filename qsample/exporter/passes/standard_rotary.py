"""Rotary position embedding as ONNX's `RotaryEmbedding`, which looks up a table where the model computes sines."""

from functools import cache

import onnx_ir as ir

from qsample.exporter.passes import rotary
from qsample.exporter.passes.editing import Builder, inputs, made_by, nodes, prune, replace, size, step_width

INT64 = int(ir.DataType.INT64)


def fuse_rotary(model: ir.Model) -> int:
    """Counts the queries and the keys. It must come before any pass that rewrites `Attention`."""
    graph, fused = model.graph, 0
    given = {value.name: value for value in graph.inputs}
    first = Builder(graph, graph[0])
    offsets = first("Range", 0, step_width(first), 1)
    positions = first("Add", first("Cast", given["start_position"], to=INT64), offsets)  # [B, S]

    @cache
    def tabulate(factor: ir.Value, length: int) -> ir.Value | None:
        values = rotary.table(model, factor, length)
        return None if values is None else first.constant(values)

    for node in nodes(graph, "Attention"):
        query, keys, *_ = inputs(node)
        for rotated in (query, made_by(keys, "TensorScatter")[1]):
            if rotation := rotary.match(rotated, size(keys, 3)):
                tables = [tabulate(factor, size(keys, 2)) for factor in (rotation.cos, rotation.sin)]
                if None not in tables:
                    add = Builder(graph, rotated.producer())
                    replace(rotated, add("RotaryEmbedding", rotation.x, *tables, positions))
                    fused += 1
    prune(model)
    return fused
