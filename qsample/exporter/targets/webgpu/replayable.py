"""Leave no buffer copy in a graph. WebGPU's capture records shaders only, so a replay would silently skip one."""

import numpy as np
import onnx_ir as ir

from qsample.errors import ParameterError
from qsample.exporter.editing import UNPICKED, Builder, infer_shapes, inputs, replace, to_rewrite

BOOL, INT32 = ir.DataType.BOOL, ir.DataType.INT32
_COPIES = {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}  # these copy a buffer only into an output
_ON_DEVICE = {
    *_COPIES,
    *("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Neg", "Abs", "Sqrt", "Reciprocal", "Exp", "Log", "Cast"),
    *("Sigmoid", "Tanh", "Erf", "Gelu", "Relu", "Softmax", "ReduceSum", "ReduceMean", "ReduceMax", "CumSum", "TopK"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "Where"),
    *("Concat", "Split", "Slice", "Expand", "Transpose", "Gather", "GatherElements"),
    *("MatMul", "MatMulNBits", "GroupQueryAttention", "RotaryEmbedding"),
    *("LayerNormalization", "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"),
}


def scatter_in_place(model: ir.Model) -> None:
    """Give each of the sampler's scatters an input that nothing else reads, so that it reuses that buffer, uncopied.

    ONNX Runtime must see that the shapes are equal. It has no scatter of booleans, so those are cast to int32.
    """
    infer_shapes(model)
    for add, node in to_rewrite(model, "ScatterElements"):
        data, index, updates = inputs(node)
        is_bool = data.dtype == BOOL
        if is_bool:
            data, updates = (add("Cast", each, to=int(INT32)) for each in (data, updates))
        written = add("ScatterElements", data if is_bool else _computed(add, data), index, updates, **node.attributes)
        replace(node.outputs[0], add("Greater", written, np.int32(0)) if is_bool else _computed(add, written))


def compute_outputs(model: ir.Model) -> None:
    """End in a shader each output that a copy would write, and each inner tensor that the back end makes an output."""
    for node in [node for node in model.graph if node.op_type in _COPIES]:
        add, result = Builder(model.graph, node), node.outputs[0]
        if result.is_graph_output() or str(result.name).startswith(UNPICKED):
            replace(result, _computed(add, add(node.op_type, *node.inputs, **node.attributes)))


def check_replayable(model: ir.Model) -> None:
    """Refuse a model that would need the host or a buffer copy in mid-step."""
    for node in model.graph:
        writes_cache = node.op_type == "ScatterElements" and inputs(node)[0].is_graph_input()
        if not (is_replayable(node) or writes_cache):
            raise ParameterError(
                f"--target webgpu cannot capture this model's {node.op_type} ({node.name}): use --target portable",
                field="target",
            )


def is_replayable(node: ir.Node) -> bool:
    users = {user.op_type for user in node.outputs[0].consumers()}
    return node.op_type in _ON_DEVICE or (node.op_type == "Shape" and users <= {"Reshape", "Expand"})


def _computed(add: Builder, x: ir.Value) -> ir.Value:
    """Pass `x` through a shader that changes no number, and that no optimizer removes."""
    return add("Max", x, x)
