"""The sampler and the scorer, each as one node of the native kernels. They share their arithmetic."""

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import Builder, replace, size
from qsample.exporter.recorder import declare
from qsample.kernels import DOMAIN
from qsample.nn import Sampler, noise

# In the order of kernels/sampler/sampler.c, after the two tables. The last of each is optional.
INPUTS = """
    logits token_masks input_ids start_position num_tokens prompt_length reset seed temperature top_k top_p min_p
    repetition_penalty presence_penalty frequency_penalty min_tokens logprobs stop_token_ids logit_bias_ids
    logit_bias_values mask_index repetition_state presence_state frequency_state num_drafts
""".split()  # noqa: SIM905
OUTPUTS = """
    tokens status token_logprobs top_ids top_logprobs repetition_state_out presence_state_out frequency_state_out
    num_accepted probs
""".split()  # noqa: SIM905


def native_sampler(sampler: Sampler, sizes: dict[str, int], opset: int) -> ir.Model:
    signature = sampler.signature.fixed(sizes)
    given = {port.name: declare(ir.Value(), port) for port in signature.graph_inputs}
    graph = ir.Graph(list(given.values()), [], nodes=[], opset_imports={"": opset}, name="qsample")
    tables = [table.numpy().astype(np.uint16) for table in (sampler.key_table, sampler.round_table[: noise.LIMB])]
    results = Builder(graph).many(
        "Sampler",
        len(OUTPUTS) - (not sampler.return_probs),
        *tables,
        *(given[name] for name in sorted(given, key=INPUTS.index)),
        domain=DOMAIN,
        num_valid=sampler.num_valid,
        max_top_k=sampler.max_top_k,
        ahead=sampler._ahead,
    )
    graph[0].name = "sampler/Sampler"
    graph.outputs.extend(declare(results[OUTPUTS.index(port.name)], port) for port in signature.graph_outputs)
    return ir.Model(graph, ir_version=10, producer_name="qsample")


def score_natively(scorer: ir.Model) -> None:
    """Replace the graph of `nn.scorer.Scorer` by the operator, which has the same inputs and outputs in order."""
    graph = scorer.graph
    logits = graph.inputs[0]
    valid = next((node.outputs[0] for node in logits.consumers() if node.op_type == "Slice"), logits)
    results = Builder(graph).many("Scorer", len(graph.outputs), *graph.inputs, domain=DOMAIN, num_valid=size(valid, 2))
    for old, new in zip(list(graph.outputs), results, strict=True):
        replace(old, new)
