"""The native sampler's graph, with inputs that reach each of its paths."""

import numpy as np
import onnx_ir as ir

from qsample.exporter.targets.native.sampler import native_sampler
from qsample.nn import Sampler
from tests import portability
from tests.graph import seed_bytes

VOCAB, POSITIONS = 2500, 2


def model(feeds=None):
    """With `feeds`, they are inside it."""
    built = native_sampler(Sampler(VOCAB, speculative=True, return_probs=True), {}, 24)
    graph = built.graph
    for value in list(graph.inputs) if feeds else ():
        graph.inputs.remove(value)
        value.const_value = ir.tensor(feeds[value.name], name=value.name)
        graph.register_initializer(value)
    return ir.to_proto(built).SerializeToString()


def feeds():
    """Four rows for each kind of setting. Of those, one has a mask, one a bias, and one a draft that is kept."""
    rng, kinds = np.random.default_rng(0), list(portability.SETTINGS.values()) * 4
    sizes = {"batch_size": len(kinds), "sampled_positions": POSITIONS, "sequence_length": 3}
    given = {
        port.name: np.full([sizes.get(a, 1) if isinstance(a, str) else a for a in port.shape], port.neutral, port.dtype)
        for port in Sampler(VOCAB, speculative=True).signature.graph_inputs
    }
    given["logits"] = rng.standard_normal((len(kinds), POSITIONS, VOCAB), np.float32) * 2
    given["input_ids"][:] = given["logits"][:, 0].argmax(-1)[:, None]
    given["seed"], given["token_masks"] = seed_bytes(range(len(kinds))), rng.random((1, VOCAB)) < 0.01
    given["num_tokens"][:], given["num_drafts"][:], given["logprobs"][:] = 3, 1, True
    given["mask_index"][::4], given["logit_bias_ids"][1::4], given["logit_bias_values"][1::4] = 0, 77, 6
    given["logits"][2::4, 0, 9], given["input_ids"][2::4, 2] = 50, 9
    for row, settings in enumerate(kinds):
        for name, value in settings.items():
            given[name][row] = value
    return given
