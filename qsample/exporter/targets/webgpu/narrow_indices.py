"""Compute indices in int32. WebGPU has no 64-bit integers, and ONNX Runtime emulates them in only a few kernels."""

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import Builder, inputs

INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64
_ALL, _FIRST = slice(None), slice(1)
# For each operator, the inputs that must share a type. The result has that type too, except for that of Equal.
_SAME_TYPE = {
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Concat", "Equal"], _ALL),
    **dict.fromkeys(["Expand", "Reshape", "Slice", "Squeeze", "Unsqueeze", "Gather", "GatherElements"], _FIRST),
}


def narrow_indices(model: ir.Model) -> None:
    graph = model.graph
    narrowed: set[ir.Value] = set()
    for node in list(graph):
        add, result = Builder(graph, node), node.outputs[-1]
        operands = inputs(node)[_SAME_TYPE.get(node.op_type, slice(0))]
        if node.op_type == "Cast" and node.attributes["to"].value == INT64:
            node.attributes["to"] = ir.AttrInt64("to", int(INT32))
        elif node.op_type == "TopK" and result.uses():
            wide, uses = result, list(result.uses())
            result = Builder(graph, graph[graph.index(node) + 1])("Cast", wide, to=int(INT32))
            for user, place in uses:
                user.replace_input_with(place, result)
        elif narrowed.intersection(operands):
            for place, operand in enumerate(operands):
                if operand not in narrowed:
                    node.replace_input_with(place, _as_int32(add, operand))
            if node.op_type == "Equal":
                continue
        else:
            if node.op_type == "GatherND" and inputs(node)[1] in narrowed:  # GatherND takes only int64 indices
                node.replace_input_with(1, add("Cast", inputs(node)[1], to=int(INT64)))
            continue
        result.type = ir.TensorType(INT32)
        narrowed.add(result)


def _as_int32(add: Builder, value: ir.Value) -> ir.Value:
    known = ir.convenience.get_const_tensor(value)
    return add("Cast", value, to=int(INT32)) if known is None else add.constant(known.numpy().astype(np.int32))
