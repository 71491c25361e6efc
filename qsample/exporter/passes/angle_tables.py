"""Look up the sines and cosines of a rotary embedding that no attention kernel took in.

WGSL promises their accuracy only between -pi and pi, and angles reach the length of the context.
"""

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from qsample.exporter.passes.editing import Builder, capacity, columns, graph_input, nodes, prune, replace


def tabulate_angles(model: ir.Model) -> int:
    graph = model.graph
    ids, start, length = graph_input(graph, "input_ids"), graph_input(graph, "start_position"), capacity(model)
    found = nodes(graph, "Sin") + nodes(graph, "Cos")
    add = Builder(graph, graph[0])
    positions = add("Add", start, columns(add))  # [B, S]
    feeds = {"input_ids": np.zeros((1, length), np.int32), "start_position": np.zeros((1, 1), np.int32)}
    for node in list(found):
        try:
            alone = ir.Model(ir.convenience.extract(graph, [ids, start], node.outputs), ir_version=model.ir_version)
        except ValueError:  # it reads another input too, as an MTP head's does
            found.remove(node)
            continue
        (table,) = map(np.asarray, ReferenceEvaluator(ir.to_proto(alone)).run(None, feeds))  # [..., 1, length, width]
        if table.shape[-3:-1] != (1, length):
            found.remove(node)
            continue
        replace(node.outputs[0], Builder(graph, node)("Gather", table[..., 0, :, :], positions, axis=table.ndim - 3))
    prune(model)
    return len(found)
