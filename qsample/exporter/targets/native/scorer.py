"""The scorer as one node of the native kernels, which has the arithmetic of their sampler."""

import onnx_ir as ir

from qsample.exporter.editing import Builder, replace, size
from qsample.kernels import DOMAIN


def score_natively(scorer: ir.Model) -> None:
    """Replace the graph of `nn.scorer.Scorer` by the operator, which has the same inputs and outputs in order."""
    graph = scorer.graph
    logits = graph.inputs[0]
    valid = next((node.outputs[0] for node in logits.consumers() if node.op_type == "Slice"), logits)
    results = Builder(graph).many("Scorer", len(graph.outputs), *graph.inputs, domain=DOMAIN, num_valid=size(valid, 2))
    for old, new in zip(list(graph.outputs), results, strict=True):
        replace(old, new)
