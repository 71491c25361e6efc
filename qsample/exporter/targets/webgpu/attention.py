"""Fuse attention into WebGPU's GroupQueryAttention, which counts a row's padding as tokens, as `model.onnx` does."""

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import Builder, attribute, graph_input, inputs, size, step_width, to_rewrite
from qsample.exporter.passes.attention.grouped import Lengths, group_attention
from qsample.exporter.passes.attention.parts import Attended
from qsample.nn.attention import WINDOW

INT32 = int(ir.DataType.INT32)
COUNTS = 16  # the index of the operator's input that counts each row's new tokens


def fuse_padded_attention(model: ir.Model) -> None:
    group_attention(model, _padded_lengths, _is_plain)


def _is_plain(node: ir.Node) -> bool:
    """Whether WebGPU's kernel gets this layer right. It ignores a softcap, and under capture a window too."""
    window, length = int(node.metadata_props[WINDOW]), size(inputs(node)[1], 2)
    return not (attribute(node.outputs[0], "softcap") or Attended.of(node).sinks or 0 < window < length)


def _padded_lengths(graph: ir.Graph) -> Lengths:
    add = Builder(graph, graph[0])
    width = add("Cast", step_width(add), to=INT32)
    ends = add("Add", add("Reshape", graph_input(graph, "start_position"), [-1]), width)
    # Not every release of the WebGPU provider has a ReduceMax of integers.
    longest = add("ReduceMax", add("Cast", ends, to=int(ir.DataType.FLOAT)), keepdims=0)
    return Lengths(add("Sub", ends, np.int32(1)), add("Cast", longest, to=INT32), None)


def count_padding(model: ir.Model) -> None:
    """Tell GroupQueryAttention how many tokens each row has, without which the CPU's kernel refuses several rows."""
    for add, node in to_rewrite(model, "GroupQueryAttention"):
        query, last = node.inputs[0], node.inputs[5]
        width = add("Cast", add("Shape", query, start=1, end=2), to=INT32)
        node.resize_inputs(COUNTS + 1)
        node.replace_input_with(COUNTS, add("Expand", width, add("Shape", last)))
