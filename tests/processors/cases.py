"""Processors, settings and bundles that several files of tests share."""

import functools
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from qsample import LogitsSampler, SamplingParams
from qsample.nn import LogitsProcessor
from qsample.params import BUILT_IN

WATERMARK = f"{Path(__file__).parents[2] / 'examples' / 'watermark.py'}:Watermark"
VOCAB = 700
KINDS = {
    "window": {"repeat_last_n": 7, "repetition_penalty": 1.6, "presence_penalty": 0.4, "frequency_penalty": 0.3},
    "long window": {"repeat_last_n": 150, "frequency_penalty": 0.2, "top_k": 30},
    "dry": {"dry_multiplier": 0.8, "top_k": 40},
    "dry with breakers": {"dry_multiplier": 2, "dry_allowed_length": 1, "dry_sequence_breakers": [[3], [1, 2]]},
    "greedy dry": {"dry_multiplier": 1, "dry_allowed_length": 0, "dry_penalty_last_n": 9, "temperature": 0},
    "sigma": {"top_n_sigma": 1.2, "temperature": 3},
    "typical": {"typical_p": 0.6, "temperature": 1.2},
    "xtc": {"xtc_probability": 1, "xtc_threshold": 0.05, "temperature": 0.7},
    "greedy xtc": {"xtc_probability": 1, "temperature": 0, "top_p": 0.9},
    "all": {"repeat_last_n": 20, "repetition_penalty": 1.1, "dry_multiplier": 0.8, "top_n_sigma": 3.5, "top_k": 300}
    | {"top_p": 0.97, "min_p": 0.002, "typical_p": 0.9, "xtc_probability": 1, "logit_bias": {9: 2.0}},
    "none": {"top_k": 20, "dry_base": 2, "xtc_threshold": 0.2, "repeat_last_n": 64, "top_n_sigma": -1},
}


class NoEcho(LogitsProcessor):
    settings = {"echo_penalty": 0.0}  # noqa: RUF012
    window = 3

    def forward(self, logits, recent, echo_penalty):
        age = torch.arange(1, self.window + 1)  # the order of the tokens matters
        is_recent = recent[:, :, None] == torch.arange(logits.shape[-1])
        return logits - echo_penalty * (is_recent * age[:, None]).sum(1)


class Idioms(LogitsProcessor):
    """Ways of writing a processor that a target has to spell otherwise. Each changes the likeliest tokens."""

    settings = {"amount": 0.0}  # noqa: RUF012
    window = 2

    def forward(self, logits, recent, amount):
        ids = torch.arange(logits.shape[-1])
        logits[:, 1:3] += amount
        logits = logits - amount * torch.zeros_like(logits).scatter_add(1, recent.clamp(min=0), (recent >= 0).float())
        logits = logits + amount * ((recent[:, :1] - 3 - ids) % 3 == 1)
        logits = logits - amount * (ids == logits.argmax(-1, keepdim=True))
        return logits.masked_fill(logits.log_softmax(-1) < -20 + 8 * amount, -torch.inf)


class Named(tuple):
    """Processors, with a short name for the folder of their bundle."""

    def __str__(self):
        return "processors"


EVERYTHING = Named([WATERMARK, NoEcho, *BUILT_IN])
OWN = {"watermark_bias": 2.0, "echo_penalty": 0.7}


def repeating_logits(random, slots, vocab):
    """A few ids are much the likeliest, so that runs of tokens recur."""
    logits = random.standard_normal((slots, vocab), np.float32) * 1.5
    logits[:, :5] = 7 + random.standard_normal((slots, 5))
    return logits


def sample(folder, backend, kinds, steps=12, **opening):
    """Yield each step's logits, each slot's prompt and output before it, and the sampler after it."""
    sampler, random = LogitsSampler(folder, slots=len(kinds), backend=backend, **opening), np.random.default_rng(0)
    prompts = [random.integers(5, size=length).tolist() for length in np.resize([40, 300, 1, 6], len(kinds))]
    outputs = [[] for _ in kinds]
    for slot, kind in enumerate(kinds):
        sampler.admit(slot, SamplingParams(seed=slot, logprobs=1, **kind), prompts[slot])
    for _ in range(steps):
        logits = repeating_logits(random, len(kinds), sampler.vocab_size)
        tokens = sampler.step(logits)
        yield logits, prompts, outputs, sampler
        outputs = [[*output, token] for output, token in zip(outputs, tokens.tolist(), strict=True)]


def tokens(folder, backend, kinds, **keywords):
    found = [sampler.outputs["tokens"][:, 0].tolist() for *_, sampler in sample(folder, backend, kinds, **keywords)]
    assert np.min(found) >= 0
    return found


def mixed():
    """Every kind of setting, and half of them with the user's processors on too."""
    return [kind | ({"extra": OWN} if number % 2 == 0 else {}) for number, kind in enumerate(KINDS.values())]


def eagerly(logits, sequence, extra):
    """A row after the two processors of EVERYTHING, as plain torch computes them."""
    row = torch.from_numpy(logits[None])
    for module in (watermark().Watermark(), NoEcho()):
        recent = torch.tensor([([-1] * module.window + sequence)[-module.window :]])
        row = module(row, recent, *(torch.tensor([[extra.get(name, 0.0)]]) for name in module.settings))
    return row[0].numpy()


@functools.cache
def watermark():
    return SimpleNamespace(**runpy.run_path(WATERMARK.rpartition(":")[0]))
