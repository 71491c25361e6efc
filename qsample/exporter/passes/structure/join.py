"""Append the sampler's graph to a model's."""

import onnx_ir as ir

from qsample.exporter.editing import take_apart
from qsample.exporter.recorder import declare
from qsample.signature import Signature


def join(model: ir.Model, logits: ir.Value, sampler: ir.Model) -> None:
    """Feed `logits` to `sampler`, which is used up. Inputs of one name are one input."""
    graph, tail = model.graph, sampler.graph
    given = {value.name: value for value in graph.inputs} | {"logits": logits}
    inputs, outputs, constants, nodes = take_apart(tail)
    for value in inputs:
        if value.name in given:
            value.replace_all_uses_with(given[value.name])
        else:
            graph.inputs.append(value)
    for value in constants:
        graph.register_initializer(value)
    graph.extend(nodes)
    graph.opset_imports.update({domain: v for domain, v in tail.opset_imports.items() if domain})
    graph.outputs[:] = [*outputs, *(value for value in graph.outputs if value is not logits)]


def declare_signature(model: ir.Model, signature: Signature) -> None:
    """Give the graph's inputs and outputs the signature's order, types and axis names."""
    graph = model.graph
    for values, ports in ((graph.inputs, signature.graph_inputs), (graph.outputs, signature.graph_outputs)):
        by_name = {value.name: value for value in values}
        values[:] = [declare(by_name[port.name], port) for port in ports]
