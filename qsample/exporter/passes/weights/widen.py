"""Make a half-precision graph compute in float32, for a CPU. Its large weights stay in their file as they are."""

import onnx_ir as ir

from qsample.exporter.editing import Builder, inputs, nodes, replace_node, weight

HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
FLOAT = ir.DataType.FLOAT


def widen(model: ir.Model) -> None:
    graph = model.graph
    for value in [*graph.inputs, *(output for node in graph for output in node.outputs)]:
        if value.dtype in HALF:
            value.type = ir.TensorType(FLOAT)
    for node in nodes(graph, "Cast"):
        if node.attributes["to"].value in HALF:
            node.attributes["to"] = ir.AttrInt64("to", int(FLOAT))
    narrow = [value for value in graph.initializers.values() if value.dtype in HALF]
    for value in narrow:
        if len(weight(value).shape) < 2:
            value.const_value = ir.tensor(weight(value).numpy().astype("float32"), name=value.name)
            value.type = ir.TensorType(FLOAT)
            continue
        for node, index in list(value.uses()):
            add = Builder(graph, node)
            if node.op_type == "Gather":  # only the rows that are looked up
                replace_node(node, add("Cast", add("Gather", *node.inputs, **node.attributes), to=int(FLOAT)))
            else:
                node.replace_input_with(index, add("Cast", value, to=int(FLOAT)))
    for node in nodes(graph, "Cast"):
        if inputs(node)[0].dtype == node.attributes["to"].value == FLOAT:
            replace_node(node, inputs(node)[0])
