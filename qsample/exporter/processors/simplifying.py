"""Reduce the graph that torch writes for a processor to what depends on its inputs, in few kinds of operator."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript.optimizer import fold_constants

from qsample.exporter.editing import attribute, constant, infer_shapes, inputs, made_by, prune, replace, to_rewrite
from qsample.exporter.passes.structure.tidy import tidy
from qsample.exporter.processors.guarding import guard_operands
from qsample.limits import MAX_VOCAB

ROUNDS = 3  # a size that one round finds to be constant lets the next infer further shapes


def simplify(model: ir.Model) -> None:
    common.InlinePass()(model)
    for _ in range(ROUNDS):
        infer_shapes(model)
        _fold_sizes(model)
        # What depends only on the vocabulary, such as a hash of every id, is worked out once.
        fold_constants(model, input_size_limit=MAX_VOCAB, output_size_limit=MAX_VOCAB, should_fold=lambda _: True)
        tidy(model)
    infer_shapes(model)
    _spell_out_assignments(model)
    _spell_out_clips(model)
    prune(model)
    tidy(model)
    infer_shapes(model)
    guard_operands(model)
    infer_shapes(model)


def _axis_read(size: ir.Value) -> object:
    """The axis that a scalar is the length of, as a number or a name, or None if it is not read from a shape."""
    shape, *index = made_by(size, "Gather") or made_by(size, "Squeeze")[:1] or [size]
    source = made_by(shape, "Shape")
    if not source or source[0].shape is None or (index and not isinstance(constant(index[0]), int)):
        return None
    axes = list(source[0].shape)[attribute(shape, "start") : attribute(shape, "end")]
    return axes[constant(index[0])] if index else axes[0] if shape is not size else None


def _fold_sizes(model: ir.Model) -> None:
    for add, node in to_rewrite(model, "Gather"):
        if isinstance(size := _axis_read(node.outputs[0]), int):
            replace(node.outputs[0], add.constant(np.int64(size)))


def _spell_out_assignments(model: ir.Model) -> None:
    """torch writes `x[:, a:b] = y` as scatters, of every row and of fixed columns. Neither needs to be one."""
    for add, node in to_rewrite(model, "ScatterND"):
        data, index, updates = inputs(node)
        if node.attributes.get_string("reduction", "none") != "none" or data.shape is None:
            continue
        counted = made_by(next(iter(made_by(index, "Unsqueeze")), None), "Range")
        fixed = ir.convenience.get_const_tensor(index)
        if counted and [constant(counted[0]), _axis_read(counted[1]), constant(counted[2])] == [0, data.shape[0], 1]:
            replace(node.outputs[0], add("Identity", updates))
        elif fixed is not None and not fixed.size:
            replace(node.outputs[0], add("Identity", data))
        elif fixed is not None and fixed.numpy().shape[1:] == (1,) and isinstance(data.shape[0], int):
            source = np.full(data.shape[0], -1)
            source[fixed.numpy()[:, 0]] = np.arange(fixed.size)
            is_written = (source >= 0).reshape(-1, *[1] * (len(data.shape) - 1))
            replace(node.outputs[0], add("Where", is_written, add("Gather", updates, source.clip(0)), data))


def _spell_out_clips(model: ir.Model) -> None:
    """A bound that a `Clip` is not given is the largest finite number, which would swallow an infinity."""
    for add, node in to_rewrite(model, "Clip"):
        result = inputs(node)[0]
        for op_type, bound in zip(("Max", "Min"), node.inputs[1:], strict=False):
            result = result if bound is None else add(op_type, result, bound)
        replace(node.outputs[0], add("Identity", result))
