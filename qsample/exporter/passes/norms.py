"""Fuse RMS normalisation, and the residual addition before it, for ONNX Runtime."""

import onnx_ir as ir

from qsample.exporter.passes.editing import (
    MICROSOFT,
    Builder,
    attribute,
    constant,
    inputs,
    made_by,
    nodes,
    only_consumer,
    prune,
    replace,
)

RMS_NORM = "SimplifiedLayerNormalization"


def fuse_norms(model: ir.Model) -> None:
    for node in nodes(model.graph, "Pow"):
        _fuse(model.graph, node)
    prune(model)
    for node in nodes(model.graph, RMS_NORM):
        total, scale = inputs(node)
        terms = made_by(total, "Add")
        if terms and total.shape is not None and len(total.shape) == 3 and all(t.shape == total.shape for t in terms):
            epsilon = attribute(node.outputs[0], "epsilon")
            normed, _, _, summed = Builder(model.graph, total.producer()).many(
                f"Skip{RMS_NORM}", 4, *terms, scale, epsilon=epsilon, domain=MICROSOFT
            )
            replace(node.outputs[0], normed)
            replace(total, summed)
    prune(model)


def _fuse(graph: ir.Graph, square: ir.Node) -> None:
    """x * 1/sqrt(mean(x^2) + epsilon) * scale."""
    x, exponent = inputs(square)
    mean = only_consumer(square.outputs[0], "ReduceMean")
    shifted = only_consumer(mean, "Add")
    inverse = only_consumer(only_consumer(shifted, "Sqrt"), "Reciprocal")
    unit = only_consumer(inverse, "Mul")
    scaled = only_consumer(unit, "Mul")
    if scaled is None or constant(exponent) != 2 or constant(made_by(mean, "ReduceMean")[1]) != [-1]:
        return
    epsilon = constant(made_by(shifted, "Add")[1])
    scale = next((value for value in made_by(scaled, "Mul") if value.is_initializer()), None)
    if x not in made_by(unit, "Mul") or not isinstance(epsilon, float) or scale is None or x.shape is None:
        return
    if scale.shape == ir.Shape([x.shape[-1]]):
        replace(scaled, Builder(graph, scaled.producer())(RMS_NORM, x, scale, epsilon=epsilon, axis=-1))
