"""Score the vocabulary with a 4-bit copy of the head, then score its best candidates again with the 8-bit one.

The head can be most of a small model's weights, and a step reads all of it. Rounding errors matter where the
probability is, so correcting a few logits removes nearly all of the harm that a 4-bit head would do.
"""

import onnx_ir as ir

from qsample.exporter.editing import Builder, replace_node, weight
from qsample.exporter.passes.weights.linears import DOMAIN, LINEAR
from qsample.exporter.passes.weights.quantized import IS_TABLE, PARTS, Reader, readers
from qsample.exporter.quantize.coarse_head import mixer

CANDIDATES = 32
GROUP = 64  # logits that are represented by their maximum while looking for the candidates


def coarsen_head(model: ir.Model) -> None:
    heads = [each for each in readers(model) if each.node.op_type == LINEAR and each.parts[0].coarse is not None]
    for head in heads:
        _rescore(Builder(model.graph, head.node), head)


def _rescore(add: Builder, head: Reader) -> None:
    node, hidden, matrix, parts = head
    (vocab, width), dtype = weight(matrix).shape.numpy(), weight(matrix).dtype
    coarse = add.constant(ir.Tensor(weight(matrix).numpy(), dtype), f"{matrix.name}.coarse")  # never stored
    coarse.meta[PARTS] = [parts[0].coarse]
    matrix.meta[IS_TABLE] = True

    wide, mixing = add("Cast", hidden, to=int(ir.DataType.FLOAT)), mixer(width).numpy()
    mixed = add("Reshape", add("MatMul", add("Reshape", wide, [-1, len(mixing)]), mixing), add("Shape", wide))
    scores = add(LINEAR, add("Cast", mixed, to=int(dtype)), coarse, domain=DOMAIN)  # [B, T, V]
    rows = add("Reshape", scores, [-1, vocab])
    ids = _candidates(add, rows, vocab)  # [B * T, K]
    precise = add("MatMul", add("Gather", matrix, ids), add("Reshape", hidden, [-1, width, 1]))
    corrected = add("ScatterElements", rows, ids, add("Reshape", precise, [0, -1]), axis=1)
    replace_node(node, add("Reshape", corrected, add("Shape", scores)))


def _candidates(add: Builder, rows: ir.Value, vocab: int) -> ir.Value:
    """The ids of each row's largest scores. They lie in the groups with the largest maxima."""
    count = min(CANDIDATES, vocab)
    if vocab % GROUP or vocab < 2 * GROUP * count:
        return add.many("TopK", 2, rows, [count])[1]
    groups = add("Reshape", rows, [0, -1, GROUP])
    best = add.many("TopK", 2, add("ReduceMax", groups, [2], keepdims=0), [count])[1]
    within = add("Reshape", add("GatherND", groups, add("Unsqueeze", best, [2]), batch_dims=1), [0, -1])
    places = add.many("TopK", 2, within, [count])[1]
    group = add("GatherElements", best, add("Div", places, GROUP), axis=1)
    return add("Add", add("Mul", group, GROUP), add("Mod", places, GROUP))
