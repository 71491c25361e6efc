"""`SwiGLU`, of ONNX Runtime's CUDA provider: silu(gate) * up in one kernel, straight from their packed projection."""

import onnx_ir as ir

from qsample.exporter.passes.editing import MICROSOFT, Builder, inputs, made_by, nodes, only_consumer, prune, replace


def fuse_swiglu(model: ir.Model) -> int:
    count = 0
    for split in nodes(model.graph, "Split"):
        if len(split.outputs) != 2 or split.attributes.get_int("axis") not in (-1, _last_axis(split.outputs[0])):
            continue
        packed, (gate, up) = inputs(split)[0], split.outputs
        if gate.shape is None or gate.shape != up.shape:
            continue
        product = only_consumer(up, "Mul")
        if product is not None and any(is_silu(factor, gate) for factor in made_by(product, "Mul")):
            replace(product, Builder(model.graph, split)("SwiGLU", packed, domain=MICROSOFT))
            count += 1
    prune(model)
    return count


def _last_axis(value: ir.Value) -> int:
    return -1 if value.shape is None else len(value.shape) - 1


def is_silu(value: ir.Value, x: ir.Value) -> bool:
    factors = made_by(value, "Mul")
    return x in factors and any(made_by(factor, "Sigmoid") == [x] for factor in factors)


def spell_out_swiglu(model: ir.Model) -> int:
    """Its definition, for the CPU, which has no kernel."""
    found = nodes(model.graph, "SwiGLU")
    for node in found:
        add = Builder(model.graph, node)
        gate, up = add.many("Split", 2, *node.inputs, axis=-1, num_outputs=2)
        replace(node.outputs[0], add("Mul", add("Mul", gate, add("Sigmoid", gate)), up))
    prune(model)
    return len(found)
