"""Draws that every runtime must agree on: equal logits, with ties, and equal seeds."""

import functools

import numpy as np
import onnx_ir as ir
import torch

from qsample.exporter.recorder import record
from qsample.nn import Sampler, noise
from qsample.signature import BATCH, Port, Signature
from tests.graph import seed_bytes

VOCAB, DRAWS = 700, 10_000
SETTINGS = {
    "greedy": {"temperature": 0},
    "plain": {},
    "top-k": {"top_k": 40},
    "wide top-k": {"top_k": 300},
    "top-p": {"top_p": 0.9},
    "min-p": {"min_p": 0.05},
    "chat": {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "repetition_penalty": 1.1, "frequency_penalty": 0.3},
}
KINDS = list(SETTINGS)


def feeds(kind):
    rng = np.random.default_rng(KINDS.index(kind))
    given = {
        port.name: np.full(
            [DRAWS if a == BATCH else 1 if isinstance(a, str) else a for a in port.shape], port.neutral, port.dtype
        )
        for port in Sampler(VOCAB).signature.graph_inputs
    }
    logits = rng.standard_normal((DRAWS, 1, VOCAB), np.float32) * 2
    logits[::2] = np.round(logits[::2] * 2) / 2  # half of the rows are full of ties
    given["logits"], given["input_ids"] = logits, logits.argmax(-1).astype(np.int32)
    given["seed"] = seed_bytes(rng.integers(2**64, size=DRAWS, dtype=np.uint64))
    given["start_position"][:, 0] = rng.integers(2**24 - 2, size=DRAWS)
    for name, value in (SETTINGS[kind] | {"num_tokens": 1}).items():
        given[name][:] = value
    return given


def in_batches(given, size=500):
    for start in range(0, DRAWS, size):
        yield {name: array if name == "token_masks" else array[start : start + size] for name, array in given.items()}


@functools.cache
def eager_tokens(kind):
    sampler = Sampler(VOCAB)
    batches = ({name: torch.from_numpy(array) for name, array in batch.items()} for batch in in_batches(feeds(kind)))
    return np.concatenate([sampler(batch, 500)["tokens"].numpy() for batch in batches]).ravel()


class Bits(Sampler):
    """The generator alone."""

    def __init__(self):
        super().__init__(2)
        inputs = (
            Port("seed", "int32", (BATCH, 8)),
            Port("position", "int32", (BATCH, 1)),
            Port("ids", "int32", (BATCH, 1, 64)),
        )
        self.signature = Signature(inputs, (), (Port("bits", "int32", (BATCH, 1, 64)),))

    def forward(self, inputs, lanes=None):
        keys = noise.round_keys(self.key_table, inputs["seed"], inputs["position"])
        return {"bits": noise.random_bits(self.round_table, keys, inputs["ids"])}


def noise_case():
    """A graph of the integer noise, inputs that reach the ends of every range, and what eager torch gives."""
    rng = np.random.default_rng(0)
    given = {
        "seed": seed_bytes(rng.integers(2**64, size=500, dtype=np.uint64)),
        "position": rng.integers(2**24, size=(500, 1), dtype=np.int32),
        "ids": rng.integers(2**24, size=(500, 1, 64), dtype=np.int32),
    }
    for name, array in given.items():
        array[0], array[1] = 0, 255 if name == "seed" else 2**24 - 1
    expected = Bits()({name: torch.from_numpy(array) for name, array in given.items()})["bits"].numpy()
    return ir.to_proto(record(Bits(), {}, opset=24, lanes=1)).SerializeToString(), given, expected
