"""Types and shapes for a pass over the sampler's graph, which is recorded without them."""

from functools import wraps

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from qsample.exporter.passes import Pass


def with_shapes(rewrite: Pass) -> Pass:
    """The shapes are dropped afterwards: inference makes up names for axes, which a model's graph may also use."""

    @wraps(rewrite)
    def inferred(model: ir.Model) -> int:
        ShapeInferencePass()(model)
        count = rewrite(model)
        for node in model.graph:
            for value in node.outputs:
                if not value.is_graph_output():
                    value.shape = None
        return count

    return inferred
