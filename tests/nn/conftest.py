import itertools

import numpy as np
import pytest

from qsample import LogitsSampler

WIDE = 20000  # enough for block maxima and the dense path


class Small:
    """A sampler for logits that can be checked by eye, as a whole vocabulary or at the start of a wide one."""

    def __init__(self, bundle, backend, slots):
        self.sampler = LogitsSampler(bundle, slots=slots, backend=backend)
        self.admit = self.sampler.admit

    def step(self, logits):
        rows = np.broadcast_to(np.asarray(logits, np.float32), (self.sampler.slots, np.shape(logits)[-1]))
        spare = self.sampler.vocab_size - rows.shape[1]
        padded = np.pad(rows, [(0, 0), (0, spare)], constant_values=-np.inf if spare < 10 else -1e4)
        tokens = self.sampler.step(padded).tolist()
        self.probs = self.sampler.outputs["probs"][:, 0, : rows.shape[1]]
        return tokens


@pytest.fixture(params=[*itertools.product(("onnxruntime", "native"), (4, WIDE)), ("torch", 4)], ids=str)
def small(request, sampler_bundle):
    backend, vocab = request.param
    return lambda slots=1: Small(sampler_bundle(vocab, return_probs=True), backend, slots)


@pytest.fixture(scope="session", params=["onnxruntime", "native"])
def on_cpu(request):
    return request.param
