"""Spell what shards exchange as TensorRT's own operator. On a CPU, the back end cuts the graph there."""

import onnx_ir as ir

from qsample.exporter.editing import attribute, inputs, replace, to_rewrite
from qsample.nn.collectives import ALL_GATHER, ALL_REDUCE
from qsample.signature import COLLECTIVE


def spell_collectives(model: ir.Model) -> None:
    for add, node in to_rewrite(model, ALL_REDUCE, ALL_GATHER):
        result, (x,) = node.outputs[0], inputs(node)
        group = {"domain": "trt", "root": -1, "nb_rank": attribute(result, "shards")}
        if node.op_type == ALL_REDUCE:
            total = add(COLLECTIVE, x, collective_operation="all_reduce", reduce_op="sum", **group)
            replace(result, add("Identity", total))  # so that no tensor which a back end asks for lies on a cut
        else:  # it joins along the first axis
            rank = len(result.shape or ())
            stacked = add(
                COLLECTIVE, add("Unsqueeze", x, [0]), collective_operation="all_gather", reduce_op="none", **group
            )
            beside = add("Transpose", stacked, perm=[*range(1, rank), 0, rank])
            replace(result, add("Reshape", beside, [*[0] * (rank - 1), -1]))
