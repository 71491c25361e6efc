"""Put the sampler behind a model that you run yourself.  Usage: python examples/own_model.py"""

import tempfile

import numpy as np

from qsample import LogitsSampler, SamplingParams, export_sampler

VOCAB = 1000
bigrams = np.random.default_rng(0).normal(size=(VOCAB, VOCAB)).astype(np.float32)  # the "model"

with tempfile.TemporaryDirectory() as folder:
    sampler = LogitsSampler(export_sampler(VOCAB, folder), slots=2)
    sampler.admit(0, SamplingParams(temperature=0, presence_penalty=2), prompt_ids=[5])
    sampler.admit(1, SamplingParams(top_p=0.9, seed=1), prompt_ids=[5, 9])
    tokens = np.array([5, 9])
    for _ in range(8):
        tokens = sampler.step(bigrams[tokens])
        print(*tokens)
