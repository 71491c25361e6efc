"""Spell the sampler's lookups and selections in the fewest nodes. On a GPU each is a launch, whatever its size."""

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import Builder, constant, inputs, made_by, nodes, only_consumer, replace, to_rewrite


def _flat_tables(model: ir.Model) -> None:
    """Rewrite `table.gather(0, index.flatten())` as `table[index]`."""
    for add, node in to_rewrite(model, "GatherElements"):
        table, index = inputs(node)
        flattened = made_by(index, "Reshape")
        if flattened and constant(flattened[1]) == [-1]:
            # The noise is the one user, and gives the result the index's shape again.
            shaped = only_consumer(node.outputs[0], "Reshape")
            assert shaped is not None, node.name
            replace(shaped, add("Gather", table, flattened[0]))


def _mask_rows(model: ir.Model) -> None:
    """Rewrite `masks[rows, ids]` without a table of pairs, since one row serves all the ids of the last axis."""
    for add, node in to_rewrite(model, "GatherND"):
        table, pairs = inputs(node)
        columns = [made_by(column, "Unsqueeze") for column in made_by(pairs, "Concat")]
        if table.name == "token_masks":
            (expanded, _), (ids, _) = columns
            rows = add("Squeeze", _before_widening(made_by(expanded, "Expand")[0]), [2])  # [B, T]
            replace(node.outputs[0], add("GatherElements", add("Gather", table, rows), ids, axis=2))


def _narrow_indices(model: ir.Model) -> None:
    """Keep indices in int32. torch widens them to int64, which these operators do not need."""
    for node in model.graph:
        if node.op_type in ("Gather", "GatherElements", "ScatterElements"):
            node.replace_input_with(1, _narrowed(Builder(model.graph, node), inputs(node)[1]))


def _narrowed(add: Builder, index: ir.Value) -> ir.Value:
    """The int32 form of `index`, also where a few small offsets were added after it was widened."""
    terms = made_by(index, "Add")
    if terms and constant(terms[1]) is not None and _before_widening(terms[0]) is not terms[0]:
        return add("Add", _before_widening(terms[0]), np.array(constant(terms[1]), np.int32))
    return _before_widening(index)


def _before_widening(index: ir.Value) -> ir.Value:
    source = made_by(index, "Cast")
    return source[0] if source and source[0].dtype == ir.DataType.INT32 else index


def _select_by_flags(model: ir.Model) -> None:
    """Make `x * flags.float()` one `Where`. They differ only where x is not finite, in a row that draws nothing."""
    for node in nodes(model.graph, "Cast"):
        (flags,), factor = inputs(node), node.outputs[0]
        if flags.dtype != ir.DataType.BOOL or factor.dtype is None:
            continue
        if all(user.op_type == "Mul" for user in factor.consumers()) and not factor.is_graph_output():
            for user, place in list(factor.uses()):
                zero = np.zeros((), factor.dtype.numpy())
                replace(user.outputs[0], Builder(model.graph, user)("Where", flags, user.inputs[1 - place], zero))


PASSES = (_flat_tables, _mask_rows, _narrow_indices, _select_by_flags)  # they need inferred types
