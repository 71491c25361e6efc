"""Make a processor's graph unable to fail. An error in an operator would end every request of its batch.

An index that is out of range, or an integer divisor of 0, is replaced by one that is not. Its row becomes NaN, which
fails that request alone.
"""

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import Builder, inputs, to_rewrite
from qsample.limits import MAX_POSITION

FLOAT = ir.DataType.FLOAT
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
_INDEXED = ("Gather", "GatherElements", "ScatterElements", "GatherND", "ScatterND")


def guard_operands(model: ir.Model) -> None:
    graph, faults = model.graph, []
    rows = (graph.inputs[0].shape or [None])[0]
    for add, node in to_rewrite(model, "Div", "Mod", *_INDEXED):
        given = inputs(node)[1]
        if given.dtype not in _INTEGERS or given.const_value is not None or not given.shape:
            continue
        safe = _in_range(add, node) if node.op_type in _INDEXED else _not_zero(add, given)
        safe.type, safe.shape = given.type, given.shape
        node.replace_input_with(1, safe)
        if add.graph is graph and given.shape[0] == rows:
            differs = add("Cast", add("Not", add("Equal", given, safe)), to=int(FLOAT))
            others = list(range(1, len(given.shape)))
            faults.append(add("Reshape", add("ReduceMax", differs, others) if others else differs, [-1, 1]))
    if faults:
        add, result = Builder(graph), graph.outputs[0]
        total = faults[0]
        for each in faults[1:]:
            total = add("Add", total, each)
        marked = add("Where", add("Greater", total, np.float32(0)), np.float32(np.nan), result)
        name, result.name = result.name, "unguarded"
        marked.name, marked.type, marked.shape = name, result.type, result.shape
        graph.outputs[0] = marked


def _not_zero(add: Builder, divisor: ir.Value) -> ir.Value:
    assert divisor.dtype is not None
    zero, one = np.arange(2, dtype=divisor.dtype.numpy())
    return add("Where", add("Equal", divisor, zero), one, divisor)


def _in_range(add: Builder, node: ir.Node) -> ir.Value:
    data, index, *_ = inputs(node)
    assert index.dtype is not None and index.shape is not None
    sizes = [size if isinstance(size, int) else MAX_POSITION for size in data.shape or [None] * 8]
    if node.op_type.endswith("ND"):
        own = np.array(sizes[node.attributes.get_int("batch_dims", 0) :][: int(str(index.shape[-1]))])
    else:
        own = np.array(sizes[node.attributes.get_int("axis", 0)])
    least, most = (np.asarray(bound, index.dtype.numpy()) for bound in (-own, own - 1))
    return add("Min", add("Max", index, least), most)
