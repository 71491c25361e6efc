"""Give each `Loop` a trip count, without which ONNX Runtime 1.32's TensorRT provider refuses it.

The condition still ends the loop. The count is beyond reach: a round settles at least one row of the batch, or removes
at least one token of the vocabulary.
"""

import onnx_ir as ir

from qsample.exporter.passes.editing import Builder

TRIP_COUNT = 1 << 30  # TensorRT counts in int32


def add_trip_counts(model: ir.Model) -> None:
    loops = [node for node in model.graph.all_nodes() if node.op_type == "Loop" and node.inputs[0] is None]
    for loop in loops:
        assert loop.graph is not None
        loop.replace_input_with(0, Builder(loop.graph).constant(TRIP_COUNT, f"{loop.name}.trip_count"))
