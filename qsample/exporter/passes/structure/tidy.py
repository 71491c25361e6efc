"""Reduce a traced graph to what it computes: no foldable constants, no identities, nothing twice, no stack traces."""

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript.optimizer import fold_constants

from qsample.exporter.editing import constant, inputs, nodes, prune, replace_node


def tidy(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        for key in [key for key in node.metadata_props if not key.startswith("qsample.")]:
            del node.metadata_props[key]  # they hold paths of the exporting machine
        for value in node.outputs:
            value.metadata_props.clear()
    model.graph.metadata_props.clear()
    # Sharing equal constants first leaves a thirtieth of the folding to do in a thirty-layer model.
    common.CommonSubexpressionEliminationPass()(model)
    prune(model)
    fold_constants(model, onnx_shape_inference=False, input_size_limit=1 << 15, output_size_limit=1 << 15)
    for node in nodes(model.graph, "Mul"):
        x, factor = inputs(node)
        if constant(factor) == 1 and not node.outputs[0].is_graph_output():
            replace_node(node, x)
    for node in nodes(model.graph, "Slice"):
        x, *bounds = inputs(node)
        start, end, *rest = map(constant, bounds)
        if start == [0] and end == [2**63 - 1] and rest[1:] in ([], [[1]]) and not node.outputs[0].is_graph_output():
            replace_node(node, x)
    prune(model)
    common.IdentityEliminationPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.DeduplicateInitializersPass(size_limit=16)(model)
    common.CommonSubexpressionEliminationPass()(model)
