"""Give each `Loop` a trip count, without which ONNX Runtime 1.32's TensorRT provider refuses it.

The condition still ends the loop. The count is beyond reach: a round settles at least one row of the batch, or removes
at least one token of the vocabulary.
"""

import onnx_ir as ir

from qsample.exporter.editing import to_rewrite

TRIP_COUNT = 1 << 30  # TensorRT counts in int32


def add_trip_counts(model: ir.Model) -> None:
    for add, loop in to_rewrite(model, "Loop"):
        if loop.inputs[0] is None:
            loop.replace_input_with(0, add.constant(TRIP_COUNT, f"{loop.name}.trip_count"))
