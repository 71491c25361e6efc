"""Choose a self-test that a device's rounding passes, and that greedy or otherwise wrong sampling fails."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qsample.bundle.self_test import Case, Logits, SelfTest
from qsample.exporter.processors.tracing import Traced
from qsample.exporter.reference import expectation
from qsample.nn import Sampler
from qsample.processing import TOKEN_STATE
from qsample.signature import BATCH

# Four steps for the shortlist and two for the dense path. Two bring two tokens, so that a prefill graph is run too.
SETTINGS: tuple[dict[str, float], ...] = (
    {"top_k": 20},
    {"top_k": 20, "top_p": 0.9},
    {},
    {"top_k": 20},
    {"top_k": 20, "min_p": 0.05},
    {"top_p": 0.9},
)
WIDTHS = (2, 1, 1)
LENGTH = 8
# A token must survive TRIALS random changes of the logits, each of this share of their spread. That is more than
# the export's check allows a graph.
JITTER, TRIALS = 0.15, 24
SEEDS = 64


def for_model(model: Any, sampler: Sampler, context: int, max_chunk: int, text: Sequence[int]) -> SelfTest:
    """The steps feed random ids, unless there is a `text`."""
    expected = expectation(model, sampler.num_valid, min(context, LENGTH), False, LENGTH, text)
    return _choose(sampler, expected.ids[0].tolist(), torch.from_numpy(expected.logprobs[0]), max_chunk, None)


def for_sampler(sampler: Sampler, max_chunk: int) -> SelfTest:
    """A self-test of the sampler alone. Its likely ids reach the vocabulary's end, where a narrow index wraps."""
    ids = np.unique(np.linspace(0, sampler.vocab_size - 1, 32).astype(int)).tolist()
    logits = Logits(-16.0, tuple(ids), tuple(place * 13 % 32 / 8 for place in range(len(ids))))
    row = torch.full([sampler.vocab_size], logits.rest)
    row[ids] = torch.tensor(logits.values)
    return _choose(sampler, [0] * LENGTH, row.expand(LENGTH, -1), max_chunk, logits)


def _choose(sampler: Sampler, ids: list[int], logits: Tensor, max_chunk: int, stored: Logits | None) -> SelfTest:
    """Choose the test's steps, given the `logits` [len(ids), V] that follow each of `ids`."""
    steps: list[Case] = []
    start = 0
    for settings, width in zip(SETTINGS, cycle(WIDTHS)):
        chunk = ids[start : start + min(width, max_chunk)]
        if not chunk:
            break
        row = logits[start + len(chunk) - 1]
        spread = float(row.std()) if stored is None else 1.0
        values = {
            "start_position": start,
            "num_tokens": len(chunk),
            "prompt_length": 1,
            "reset": int(start == 0),
            "temperature": round(min(max(spread, 0.25), 8), 2),
            **settings,
            **(sampler.processor.findings.trial if isinstance(sampler.processor, Traced) else {}),
        }
        inputs = {"input_ids": tuple(chunk), **{name: (value,) for name, value in values.items()}}
        seed, token = _steadiest(sampler, inputs | _remembered(sampler, ids[:start]), row, JITTER * spread)
        steps.append(Case({**inputs, "seed": seed}, stored, token))
        start += len(chunk)
    # Rounding can send a token to another expert, which changes a model's logits by more than any jitter.
    spare = int(stored is None and len(steps) == len(SETTINGS))
    return SelfTest(tuple(steps), len(steps) - spare)


def _remembered(sampler: Sampler, ids: list[int]) -> dict[str, tuple[float, ...]]:
    """The sampler's ring of tokens after `ids`, if it has one."""
    length = sampler.processing.remembered
    latest = {position % length: token for position, token in enumerate(ids)} if length else {}
    return {TOKEN_STATE: tuple(latest.get(place, 0) for place in range(length))}


def _steadiest(
    sampler: Sampler, given: Mapping[str, tuple[float, ...]], row: Tensor, jitter: float
) -> tuple[tuple[int, ...], int]:
    """The bytes of a seed whose token is not the greedy one and is least moved by `jitter`, and that token."""
    generator = torch.Generator().manual_seed(0)
    inputs = {}
    for port in sampler.signature.fixed({BATCH: TRIALS}).graph_inputs:
        dtype, shape = getattr(torch, port.dtype), [size if isinstance(size, int) else 1 for size in port.shape]
        if port.name in given:
            inputs[port.name] = torch.tensor([given[port.name]] * TRIALS).to(dtype)
        else:
            inputs[port.name] = torch.full(shape, port.neutral or 0, dtype=dtype)
    inputs["logits"] = row + jitter * torch.randn(TRIALS, 1, len(row), generator=generator)
    inputs["logits"][0] = row

    candidates = []
    for seed in torch.randint(256, (SEEDS, 8), generator=generator, dtype=torch.int32):
        tokens = sampler({**inputs, "seed": seed.expand(TRIALS, -1)})["tokens"][:, 0]
        is_greedy = tokens[0] == row[: sampler.num_valid].argmax()
        agreeing = 0 if is_greedy else int((tokens == tokens[0]).sum())
        candidates.append((agreeing, tuple(seed.tolist()), int(tokens[0])))
        if agreeing == TRIALS:
            break
    return max(candidates)[1:]
