"""The sampler and the scorer, each as one node of the native kernels. They share their arithmetic."""

from collections.abc import Mapping
from dataclasses import replace as replace_fields

import numpy as np
import onnx_ir as ir
from torch import Tensor

from qsample.exporter.editing import Builder, replace, size
from qsample.exporter.recorder import declare, record
from qsample.kernels import DOMAIN, SAMPLER_INPUTS, SAMPLER_OUTPUTS
from qsample.nn import Sampler, noise
from qsample.processing import PROCESSED, TOKEN_STATE
from qsample.signature import Signature


class _UpToTheKernel(Sampler):
    """The part of a sampler that the kernel leaves to stock operators: the user's processors, if it has any."""

    def _signature(self) -> Signature:
        whole = super()._signature()
        processed = [replace_fields(whole.inputs[0], name=PROCESSED)] if self.processing.own else []
        return Signature(whole.inputs, tuple(replace_fields(port, output=None) for port in whole.state), (*processed,))

    def forward(self, inputs: Mapping[str, Tensor], lanes: int = 1) -> dict[str, Tensor]:
        return {PROCESSED: self._process(inputs, inputs["logits"], self._past(inputs, self._places(inputs)))}


def native_sampler(sampler: Sampler, sizes: dict[str, int], opset: int) -> ir.Model:
    signature = sampler.signature.fixed(sizes)
    model = record(_UpToTheKernel.like(sampler), sizes, opset=opset, lanes=1)
    graph = model.graph
    given = {str(value.name): value for value in (*graph.inputs, *graph.outputs)}
    graph.outputs.clear()
    usual = [name for name in SAMPLER_INPUTS if name in given]
    own = [name for name in given if name not in usual and name not in sampler.processing.settings]
    has_ring = TOKEN_STATE in given
    tables = [table.numpy().astype(np.uint16) for table in (sampler.key_table, sampler.round_table[: noise.LIMB])]
    results = Builder(graph).many(
        "Sampler",
        len(SAMPLER_OUTPUTS) - (0 if has_ring else 1 if sampler.return_probs else 2),
        *tables,
        *(given[name] for name in (*usual, *own)),
        domain=DOMAIN,
        num_valid=sampler.num_valid,
        max_top_k=sampler.max_top_k,
        ahead=sampler._ahead,
        **{name: index for index, name in enumerate(own, len(tables) + len(usual))},
        **({"probs": int(sampler.return_probs)} if has_ring else {}),
    )
    graph[-1].name = "sampler/Sampler"
    made = dict(zip(SAMPLER_OUTPUTS, results, strict=False))
    if has_ring and not sampler.return_probs:
        made["probs"].name = ""  # which is how a node leaves an output out
    graph.outputs.extend(declare(made[port.name], port) for port in signature.graph_outputs)
    return model


def score_natively(scorer: ir.Model) -> None:
    """Replace the graph of `nn.scorer.Scorer` by the operator, which has the same inputs and outputs in order."""
    graph = scorer.graph
    logits = graph.inputs[0]
    valid = next((node.outputs[0] for node in logits.consumers() if node.op_type == "Slice"), logits)
    results = Builder(graph).many("Scorer", len(graph.outputs), *graph.inputs, domain=DOMAIN, num_valid=size(valid, 2))
    for old, new in zip(list(graph.outputs), results, strict=True):
        replace(old, new)
