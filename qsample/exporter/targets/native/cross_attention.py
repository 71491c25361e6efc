"""Attention with no mask as a native operation, and the layout in which it reads an encoder's keys and values."""

import onnx_ir as ir

from qsample.exporter.editing import Builder, attribute, inputs, size, to_rewrite
from qsample.exporter.passes.attention.parts import flattened, put_in_place, tokens_first
from qsample.exporter.targets.native.chains import add_operation
from qsample.kernels import GROUP
from qsample.nn.attention import ATTEND_ALL
from qsample.signature import IMAGE_EMBEDDINGS


def attend_all_natively(model: ir.Model) -> None:
    """Keys and values are laid out for the kernels here, unless they are the graph's inputs and so already are."""
    for add, node in to_rewrite(model, ATTEND_ALL):
        query, keys, values = inputs(node)
        heads, length, width = (size(keys, axis) for axis in (1, 2, 3))
        if not keys.is_graph_input():
            keys, values = _as_keys(add, keys), _as_values(add, values)
        operands = {"query": flattened(add, tokens_first(add, query)), "key_cache": keys, "value_cache": values}
        settings = {"heads": heads, "kv_heads": heads, "size": width, "scale": attribute(node.outputs[0], "scale")}
        put_in_place(add, node, *add_operation(add, "attention", operands, sees=length, **settings))


def lay_out_natively(model: ir.Model) -> None:
    """Give a speech encoder's outputs the layout of the kernels' caches."""
    add, outputs = Builder(model.graph), model.graph.outputs
    for place, output in enumerate(list(outputs)):
        if output.name == IMAGE_EMBEDDINGS:
            continue
        laid_out = (_as_keys if "key" in str(output.name) else _as_values)(add, output)
        laid_out.name, output.name = output.name, laid_out.name
        outputs[place] = laid_out


def _as_keys(add: Builder, x: ir.Value) -> ir.Value:
    padded = add("Pad", x, [0, 0, 0, 0, 0, 0, -size(x, 2) % GROUP, 0])
    return add("Transpose", add("Reshape", padded, [0, 0, -1, GROUP, size(x, 3)]), perm=[0, 1, 2, 4, 3])


def _as_values(add: Builder, x: ir.Value) -> ir.Value:
    return add("Pad", x, [0, 0, 0, 0, 0, 0, -size(x, 2) % GROUP, -size(x, 3) % GROUP])
