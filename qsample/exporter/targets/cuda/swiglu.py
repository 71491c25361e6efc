"""`SwiGLU`, of ONNX Runtime's CUDA provider: silu(gate) * up in one kernel, straight from their packed projection."""

import onnx_ir as ir

from qsample.exporter.editing import MICROSOFT, replace_node, to_rewrite
from qsample.exporter.passes.layers.gates import packed_input
from qsample.nn.markers import GATE


def fuse_swiglu(model: ir.Model) -> None:
    for add, node in to_rewrite(model, GATE):
        if packed := packed_input(node.outputs[0], "silu"):
            replace_node(node, add("SwiGLU", packed, domain=MICROSOFT))


def spell_out_swiglu(model: ir.Model) -> None:
    """Replace the operator by its definition, for the export's check. The CPU provider has no kernel for it."""
    for add, node in to_rewrite(model, "SwiGLU"):
        gate, up = add.many("Split", 2, *node.inputs, axis=-1, num_outputs=2)
        replace_node(node, add("Mul", add("Mul", gate, add("Sigmoid", gate)), up))
