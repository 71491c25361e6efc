"""Attention with no mask, as a speech model has to its audio."""

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import MICROSOFT, Builder, attribute, inputs, replace_node, size, to_rewrite
from qsample.exporter.passes.attention.parts import flattened, put_in_place, tokens_first
from qsample.nn.attention import ATTEND_ALL


def scaled_query(add: Builder, node: ir.Node) -> ir.Value:
    query, scale = inputs(node)[0], attribute(node.outputs[0], "scale")
    return query if scale == 1 else add("Mul", query, np.asarray(scale, (query.dtype or ir.DataType.FLOAT).numpy()))


def attend_all_plainly(model: ir.Model) -> None:
    for add, node in to_rewrite(model, ATTEND_ALL):
        _, keys, values = inputs(node)
        scores = add("MatMul", scaled_query(add, node), add("Transpose", keys, perm=[0, 1, 3, 2]))
        replace_node(node, add("MatMul", add("Softmax", scores, axis=-1), values))


def attend_all_by_heads(model: ir.Model) -> None:
    """Use ONNX Runtime's `MultiHeadAttention`, which never holds all of an encoder's scores."""
    for add, node in to_rewrite(model, ATTEND_ALL):
        settings = {"num_heads": size(inputs(node)[0], 1), **node.attributes}
        flat = [flattened(add, tokens_first(add, each)) for each in inputs(node)]
        put_in_place(add, node, add("MultiHeadAttention", *flat, domain=MICROSOFT, **settings))
