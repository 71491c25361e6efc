"""The requests and logits that the stored sampler was given. Changing them would void its stored tokens."""

import hashlib

import numpy as np

from qsample import LogitsSampler, SamplingParams

VOCAB = 300
STEPS = 12
REQUESTS = [
    {"temperature": 0, "frequency_penalty": 0.5},
    {"seed": 1, "top_p": 0.9},
    {"seed": 2, "top_k": 20, "repetition_penalty": 1.3},
    {"seed": 3, "temperature": 2.0},
]


def logits(step):
    """From a hash, because numpy does not promise the same random stream in every release."""
    words = np.frombuffer(hashlib.shake_256(bytes([step])).digest(2 * len(REQUESTS) * VOCAB), "<u2")
    return words.reshape(len(REQUESTS), VOCAB).astype(np.float32) / 8192


def draw(bundle, backend):
    sampler = LogitsSampler(bundle, slots=len(REQUESTS), backend=backend)
    for slot, settings in enumerate(REQUESTS):
        sampler.admit(slot, SamplingParams(**settings), prompt_ids=[5, 6, 7])
    return np.transpose([sampler.step(logits(step)).tolist() for step in range(STEPS)]).tolist()
