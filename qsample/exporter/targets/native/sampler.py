"""The sampler and the scorer, each as one node of the native kernels. They share their arithmetic."""

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import Builder, replace, size
from qsample.exporter.recorder import declare
from qsample.kernels import DOMAIN, SAMPLER_INPUTS, SAMPLER_OUTPUTS
from qsample.nn import Sampler, noise


def native_sampler(sampler: Sampler, sizes: dict[str, int], opset: int) -> ir.Model:
    signature = sampler.signature.fixed(sizes)
    given = {port.name: declare(ir.Value(), port) for port in signature.graph_inputs}
    graph = ir.Graph(list(given.values()), [], nodes=[], opset_imports={"": opset}, name="qsample")
    tables = [table.numpy().astype(np.uint16) for table in (sampler.key_table, sampler.round_table[: noise.LIMB])]
    results = Builder(graph).many(
        "Sampler",
        len(SAMPLER_OUTPUTS) - (not sampler.return_probs),
        *tables,
        *(given[name] for name in sorted(given, key=SAMPLER_INPUTS.index)),
        domain=DOMAIN,
        num_valid=sampler.num_valid,
        max_top_k=sampler.max_top_k,
        ahead=sampler._ahead,
    )
    graph[0].name = "sampler/Sampler"
    made = dict(zip(SAMPLER_OUTPUTS, results, strict=False))
    graph.outputs.extend(declare(made[port.name], port) for port in signature.graph_outputs)
    return ir.Model(graph, ir_version=10, producer_name="qsample")


def score_natively(scorer: ir.Model) -> None:
    """Replace the graph of `nn.scorer.Scorer` by the operator, which has the same inputs and outputs in order."""
    graph = scorer.graph
    logits = graph.inputs[0]
    valid = next((node.outputs[0] for node in logits.consumers() if node.op_type == "Slice"), logits)
    results = Builder(graph).many("Scorer", len(graph.outputs), *graph.inputs, domain=DOMAIN, num_valid=size(valid, 2))
    for old, new in zip(list(graph.outputs), results, strict=True):
        replace(old, new)
