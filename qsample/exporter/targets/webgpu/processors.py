"""Lower the graph of a user's processors to what WebGPU can capture. torch wrote it, so it may have any operator."""

import numpy as np
import onnx_ir as ir

from qsample.errors import ParameterError
from qsample.exporter.editing import Builder, infer_shapes, inputs, replace, to_rewrite
from qsample.exporter.passes.operators import missing_kernels
from qsample.exporter.passes.operators.scatters import spell_out_scatters
from qsample.exporter.processors.tracing import ROWS, place_of
from qsample.exporter.targets.webgpu.device_sizes import count_on_device, reshape_without_arithmetic
from qsample.exporter.targets.webgpu.replayable import is_replayable

BOOL, FLOAT, INT32, INT64 = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64
# Every input of these but the first is a size or an axis, which stays in int64.
_WITH_SIZES = {"Reshape", "Expand", "Slice", "Squeeze", "Unsqueeze", "Split", "Pad", "Tile", "TopK", "CumSum"}
_WITH_SIZES |= {"ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"}
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_OF_ANY_TYPE = {"Cast", "Not", "Shape", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_OF_INTEGERS = {*_COMPARISONS, "Add", "Sub", "Mul", "Div", "Min", "Max", "Where", "Gather", "Concat"}
_DATA = {"Where": slice(1, None), **dict.fromkeys(["Gather", "GatherElements", "GatherND"], slice(1))}  # of the inputs
_FINDING = ("TopK", "ArgMax", "ArgMin")  # the last result of these is in int64
_FURTHER = {*_FINDING, "GatherND", "ReduceMin", "Floor", "Ceil", "Tile"}  # than a model needs


def _spell_out(model: ir.Model) -> None:
    for add, node in to_rewrite(model, "ConstantOfShape"):
        fill = node.attributes.get_tensor("value")
        value = np.float32(0) if fill is None else fill.numpy().reshape(())
        replace(node.outputs[0], add("Expand", value, node.inputs[0]))
    for add, node in to_rewrite(model, "LogSoftmax"):
        axes = [node.attributes.get_int("axis", -1)]
        below = add("Sub", node.inputs[0], add("ReduceMax", node.inputs[0], axes))
        replace(node.outputs[0], add("Sub", below, add("Log", add("ReduceSum", add("Exp", below), axes))))
    for add, node in to_rewrite(model, "Sign"):
        x = add("Cast", node.inputs[0], to=int(FLOAT))
        above, below = (add("Cast", add(test, x, np.float32(0)), to=int(FLOAT)) for test in ("Greater", "Less"))
        replace(node.outputs[0], add("Cast", add("Sub", above, below), to=int(inputs(node)[0].dtype or FLOAT)))
    for add, node in to_rewrite(model, "Gemm"):
        x, matrix, *bias = inputs(node)
        factors = {node.attributes.get_float(name, 1) for name in ("alpha", "beta")}
        if factors == {1} and not node.attributes.get_int("transA", 0):
            product = add("MatMul", x, add("Transpose", matrix) if node.attributes.get_int("transB", 0) else matrix)
            replace(node.outputs[0], add("Add", product, *bias) if bias else product)
    for add, node in to_rewrite(model, "Xor"):
        replace(node.outputs[0], add("Not", add("Equal", *node.inputs)))
    missing_kernels.spell_out_cast_like(model)
    for add, node in to_rewrite(model, "Mod"):
        a, b = inputs(node)
        if a.dtype in (INT32, INT64) and not node.attributes.get_int("fmod", 0):  # its sign is the divisor's
            zero = np.zeros((), a.dtype.numpy())
            rest = add("Sub", a, add("Mul", add("Div", a, b), b))
            is_wrong = add("Where", add("Less", b, zero), add("Sub", zero, rest), rest)
            replace(node.outputs[0], add("Where", add("Less", is_wrong, zero), add("Add", rest, b), rest))


def _expand_without_arithmetic(model: ir.Model) -> None:
    """Expand the static axes by a constant, and then the rows by the `Shape` of a column of the logits.

    Any other `Shape` might follow a `Transpose`, which ONNX Runtime would turn into arithmetic on the host.
    """
    logits = model.graph.inputs[0]
    for add, node in to_rewrite(model, "Expand"):
        (x, shape), sizes = inputs(node), node.outputs[0].shape
        if not (shape.const_value is None and sizes and all(isinstance(n, int) or str(n) == ROWS for n in sizes)):
            continue
        x = add("Expand", x, [size if isinstance(size, int) else 1 for size in sizes])
        for axis in (axis for axis, size in enumerate(sizes) if not isinstance(size, int)):
            column = add("Reshape", add("Slice", logits, [0], [1], [1]), [-1] + [1] * (len(sizes) - axis - 1))
            x = add("Expand", x, add("Shape", column))
        replace(node.outputs[0], x)


def _narrow_integers(model: ir.Model) -> None:
    """Compute every integer in int32. The export has seen to it that none is large."""
    graph = model.graph
    for node in list(graph):
        add = Builder(graph, node)
        if node.op_type == "Cast" and node.attributes["to"].value == INT64:
            node.attributes["to"] = ir.AttrInt64("to", int(INT32))
        for place, value in enumerate(node.inputs[: 1 if node.op_type in _WITH_SIZES else None]):
            maker = value and value.producer()
            if value is not None and value.const_value is not None and value.const_value.dtype == INT64:
                node.replace_input_with(place, add.constant(value.const_value.numpy().astype(np.int32)))
            elif maker and maker.op_type in _FINDING and value is maker.outputs[-1]:
                node.replace_input_with(place, add("Cast", value, to=int(INT32)))
        if node.op_type == "GatherND":  # which takes only int64 indices
            node.replace_input_with(1, add("Cast", node.inputs[1], to=int(INT64)))
        for result in node.outputs if node.op_type not in ("Shape", *_FINDING) else ():
            result.type = ir.TensorType(INT32) if result.dtype == INT64 else result.type


def _compute_in_float32(model: ir.Model) -> None:
    """Few kernels take integers or truth values, so give the others floats. No integer is large enough to round."""
    infer_shapes(model)
    for node in list(model.graph):
        places = range(len(node.inputs))[_DATA.get(node.op_type, slice(1 if node.op_type in _WITH_SIZES else None))]
        kinds = {value.dtype for place in places if (value := node.inputs[place])} & {BOOL, INT32}
        if node.op_type in _OF_ANY_TYPE or not kinds or (kinds == {INT32} and node.op_type in _OF_INTEGERS):
            continue
        add, given = Builder(model.graph, node), list(node.inputs)
        for place in places:
            given[place] = add("Cast", given[place], to=int(FLOAT))
        made = add.many(node.op_type, len(node.outputs), *given, domain=node.domain, **node.attributes)
        for old, new in zip(node.outputs, made, strict=True):
            is_cast = old.dtype in kinds and node.op_type not in _COMPARISONS
            replace(old, add("Cast", new, to=int(old.dtype or FLOAT)) if is_cast else new)


def _check(model: ir.Model) -> None:
    for node in model.graph:
        is_wide = any(value.dtype == ir.DataType.DOUBLE for value in node.outputs)
        if is_wide or not (is_replayable(node) or node.op_type in _FURTHER):
            what = "float64" if is_wide else f"the operator {node.op_type}"
            raise ParameterError(
                f"--target webgpu cannot run {what} in a processor ({place_of(node)}). Write that line another way.",
                field="processors",
            )


PASSES = (
    *(_spell_out, spell_out_scatters, missing_kernels.spell_out_logic, missing_kernels.spell_out_padding),
    *(reshape_without_arithmetic, _expand_without_arithmetic, count_on_device),
    *(_check, _narrow_integers, _compute_in_float32),
)
