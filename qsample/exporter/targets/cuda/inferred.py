"""Types and shapes for a pass over the sampler's graph, which is recorded without them."""

from functools import wraps

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from qsample.exporter.passes import Pass


def with_shapes(rewrite: Pass) -> Pass:
    """Run `rewrite` with shapes, then drop them: inference makes up names for axes that a model may also use."""

    @wraps(rewrite)
    def inferred(model: ir.Model) -> None:
        ShapeInferencePass()(model)
        rewrite(model)
        for node in model.graph:
            for value in node.outputs:
                if not value.is_graph_output():
                    value.shape = None

    return inferred
