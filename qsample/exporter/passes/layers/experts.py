"""A mixture's products: `Route` gives each expert its input, each has a `Linear`, and `Merge` collects the results.

Only the two ends differ by target, so an expert's weights are spelled like any others.
"""

from functools import cache

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import Builder, attribute, inputs, made_by, replace_node, size, to_rewrite, weight
from qsample.exporter.passes.weights.linears import DOMAIN, LINEAR
from qsample.exporter.passes.weights.quantized import ORIGIN, quantized_weights
from qsample.nn.experts import EXPERTS

ROUTE = "Route"  # (x, chosen) -> an input for each expert
MERGE = "Merge"  # (chosen, weights or None, each expert's result)


def split_stacks(model: ir.Model) -> None:
    for add, node in to_rewrite(model, EXPERTS):
        result, (x, chosen, stack, *weights) = node.outputs[0], inputs(node)
        matrices, products = weight(stack).numpy(), []
        for expert, own in enumerate(add.many(ROUTE, len(matrices), x, chosen, domain=DOMAIN)):
            array = matrices[expert].T if attribute(result, "transposed") else matrices[expert]
            matrix = add.constant(ir.Tensor(array), f"{stack.name}.{expert}")
            matrix.meta[ORIGIN] = stack.meta[ORIGIN]._replace(expert=expert)
            products.append(add(LINEAR, own, matrix, domain=DOMAIN))
            own.type = products[-1].type = x.type
        replace_node(node, add(MERGE, chosen, weights[0] if weights else None, *products, domain=DOMAIN))


def route_by_rows(model: ir.Model) -> None:
    """Sort the rows by expert, so that each multiplies only its own. Shapes then depend on the data."""

    # ONNX Runtime's 4-bit product takes rows in pairs, and rounds a last odd one differently. Its bits would then
    # depend on which experts the other slots chose.
    in_pairs = any(parts[0].bits == 4 for parts in quantized_weights(model).values())

    @cache
    def ordering(chosen: ir.Value, experts: int) -> tuple[ir.Value, ir.Value, ir.Value]:
        """The choices in order of expert, the way back, and how many each expert has."""
        flat, numbers = add("Reshape", chosen, [-1]), np.arange(experts)
        is_own = add("Cast", add("Equal", add("Unsqueeze", flat, [1]), numbers), to=int(ir.DataType.INT64))
        counts, real = add("ReduceSum", is_own, [0], keepdims=0), add("Shape", flat)
        if in_pairs:  # an expert with an odd count is given a spare choice, and the other spares sort to the end
            odd = add("Mod", counts, 2)
            flat = add("Concat", flat, add("Where", add("Equal", odd, 1), numbers, experts), axis=0)
            counts = add("Add", counts, odd)
        order = add.many("TopK", 2, flat, add("Shape", flat), largest=0)[1]
        back = add.many("TopK", 2, order, real, largest=0)[1]
        if in_pairs:
            order = add("Min", add("Slice", order, [0], add("ReduceSum", counts, [0])), add("Sub", real, 1))
        return order, back, counts

    for add, node in to_rewrite(model, ROUTE):
        x, chosen = inputs(node)
        order, _, counts = ordering(chosen, len(node.outputs))
        places = order if has_choices(x) else add("Div", order, size(chosen, 1))
        rows = add("Gather", add("Reshape", x, [-1, size(x, -1)]), places)
        replace_node(node, *add.many("Split", len(node.outputs), rows, counts, axis=0))
    for add, node in to_rewrite(model, MERGE):
        chosen, products = inputs(node)[0], node.inputs[2:]
        rows = add("Gather", add("Concat", *products, axis=0), ordering(chosen, len(products))[1])
        _finish(add, node, add("Reshape", rows, [-1, size(chosen, 1), size(node.outputs[0], -1)]))


def run_every_expert(model: ir.Model) -> None:
    """Keep shapes fixed: every expert multiplies every row, and unchosen results are dropped. No weight is copied."""

    @cache
    def is_chosen(chosen: ir.Value, expert: int) -> ir.Value:
        return add("Equal", by_choice(chosen), np.int32(expert))

    @cache
    def by_choice(chosen: ir.Value) -> ir.Value:
        return add("Unsqueeze", add("Cast", chosen, to=int(ir.DataType.INT32)), [2])

    for add, node in to_rewrite(model, ROUTE):
        x, chosen = inputs(node)
        own = [x] * len(node.outputs)
        if has_choices(x):
            zero = add.constant(np.zeros((), (x.dtype or ir.DataType.FLOAT).numpy()))
            picked = (add("Where", is_chosen(chosen, expert), x, zero) for expert in range(len(own)))
            own = [add("ReduceSum", each, [1], keepdims=0) for each in picked]
        replace_node(node, *own)
    for add, node in to_rewrite(model, MERGE):
        chosen, (first, *others) = inputs(node)[0], node.inputs[2:]
        results = add("Unsqueeze", first, [1])
        for expert, product in enumerate(others, 1):
            results = add("Where", is_chosen(chosen, expert), add("Unsqueeze", product, [1]), results)
        _finish(add, node, results)
    model.graph.sort()


def experts_of(merge: ir.Node) -> list[ir.Node]:
    return [expert for product in merge.inputs[2:] if product and (expert := product.producer())]


def routed_input(merge: ir.Node) -> ir.Value:
    return made_by(inputs(experts_of(merge)[0])[0], ROUTE)[0]


def has_choices(x: ir.Value) -> bool:
    """Whether it has a row for each choice, and not one for each token."""
    return len(x.shape or ()) == 3


def _finish(add: Builder, merge: ir.Node, results: ir.Value) -> None:
    """Replace `merge` by `results` [N, K, out], or by their weighted sum if it has weights."""
    if (weights := merge.inputs[1]) is not None:
        results = add("ReduceSum", add("Mul", results, add("Unsqueeze", weights, [2])), [1], keepdims=0)
    replace_node(merge, results)
