"""Leave no buffer copy in a graph. WebGPU's capture records shaders only, so a replay would silently skip one."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from qsample.errors import ParameterError
from qsample.exporter.editing import UNPICKED, Builder, inputs, nodes, replace

BOOL, INT32 = ir.DataType.BOOL, ir.DataType.INT32
_COPIES = {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}  # free within a graph, but not into an output
_ON_DEVICE = {
    *_COPIES,
    *("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Neg", "Abs", "Sqrt", "Reciprocal", "Exp", "Log", "Cast"),
    *("Sigmoid", "Tanh", "Erf", "Gelu", "Relu", "Softmax", "ReduceSum", "ReduceMean", "ReduceMax", "CumSum", "TopK"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "Where"),
    *("Concat", "Split", "Slice", "Expand", "Transpose", "Gather", "GatherElements"),
    *("MatMul", "MatMulNBits", "GroupQueryAttention"),
    *("LayerNormalization", "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"),
}


def scatter_in_place(model: ir.Model) -> None:
    """A scatter copies its input unless it can take over that buffer, so give it one that nothing else reads.

    For the sampler's state, whose shapes ONNX Runtime can see are equal. Booleans have no kernel, so they go as int32.
    """
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for node in nodes(model.graph, "ScatterElements"):
        add, (data, index, updates) = Builder(model.graph, node), inputs(node)
        is_bool = data.dtype == BOOL
        if is_bool:
            data, updates = (add("Cast", each, to=int(INT32)) for each in (data, updates))
        written = add("ScatterElements", data if is_bool else _computed(add, data), index, updates, **node.attributes)
        replace(node.outputs[0], add("Greater", written, np.int32(0)) if is_bool else _computed(add, written))


def compute_outputs(model: ir.Model) -> None:
    graph = model.graph
    for place, output in enumerate(list(graph.outputs)):
        maker = output.producer()
        if maker is not None and maker.op_type in _COPIES:
            computed = _computed(Builder(graph), output)
            computed.type, computed.shape = output.type, output.shape
            computed.name, output.name = output.name, computed.name
            graph.outputs[place] = computed
    for node in [node for node in graph if node.op_type in _COPIES and str(node.outputs[0].name).startswith(UNPICKED)]:
        add = Builder(graph, node)  # the back end makes these outputs too
        replace(node.outputs[0], _computed(add, add(node.op_type, *node.inputs, **node.attributes)))


def check_replayable(model: ir.Model) -> None:
    """Refuse a model that would need the host or a buffer copy in mid-step."""
    for node in model.graph:
        users = {user.op_type for user in node.outputs[0].consumers()}
        writes_cache = node.op_type == "ScatterElements" and inputs(node)[0].is_graph_input()  # in place
        reads_shape = node.op_type == "Shape" and users <= {"Reshape", "Expand"}
        if not (node.op_type in _ON_DEVICE or writes_cache or reads_shape):
            raise ParameterError(
                f"--target webgpu cannot capture this model's {node.op_type} ({node.name}): use --target portable",
                field="target",
            )


def _computed(add: Builder, x: ir.Value) -> ir.Value:
    """Pass `x` through a shader that changes no number, and that no optimizer removes."""
    return add("Max", x, x)
