"""Give dynamic axes a size, and work out what depended on them."""

from collections.abc import Mapping

import onnx_ir as ir
from onnxscript.optimizer import fold_constants

from qsample.exporter.passes.editing import UNPICKED, prune


def fix_axes(model: ir.Model, sizes: Mapping[str, int]) -> None:
    made, count = [value for node in model.graph for value in node.outputs], len(model.graph.outputs)
    for value in [*model.graph.inputs, *made]:
        if value.shape is not None:
            value.shape = ir.Shape([sizes.get(str(axis), axis) for axis in value.shape])
    # Folding would lose the names of the tensors that a scoring graph reads, unless they are outputs meanwhile.
    model.graph.outputs.extend(value for value in made if str(value.name).startswith(UNPICKED))
    fold_constants(model, onnx_shape_inference=True, input_size_limit=64, output_size_limit=1 << 12)
    del model.graph.outputs[count:]
    prune(model)


def fold_shapes(model: ir.Model) -> None:
    """Give every value of a static graph its shape, and compute none at run time."""
    fix_axes(model, {})
