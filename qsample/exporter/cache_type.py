"""Choose the type of a quantized bundle's cache: float16, unless that measurably harms this model."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from qsample.backends import Setup
from qsample.backends.caching import Caching
from qsample.bundle import Bundle, write_manifest
from qsample.options import NATIVE
from qsample.runtime.batch import Batch
from qsample.runtime.flat_runs import SCORED_LOGITS

PROSE = Path(__file__).with_name("prose.txt")
MAX_ADDED_KL = 0.001
TOKENS = 384
LEAST_VARIETY = 16  # different tokens
COMPARED = 64  # each position's likeliest tokens. The rest count as one
AT_ONCE = 32  # positions whose logits are held together


class Prediction(NamedTuple):
    """What a model expects after each token of a text."""

    ids: list[int]
    best_ids: torch.Tensor  # [tokens, COMPARED]
    logprobs: torch.Tensor  # [tokens, COMPARED + 1], of those and of the rest


def _grouped(logits: torch.Tensor, best_ids: torch.Tensor) -> torch.Tensor:
    logprobs = logits.float().log_softmax(-1)
    rest = logprobs.scatter(-1, best_ids, -torch.inf).logsumexp(-1, keepdim=True)
    return torch.cat([logprobs.gather(-1, best_ids), rest], -1)


def prose_ids(tokenizer: Any, num_valid: int) -> list[int]:
    """The start of some English prose, or nothing if the model's tokenizer has few tokens for it."""
    ids = [] if tokenizer is None else tokenizer.encode(PROSE.read_text(encoding="utf-8")[: 8 * TOKENS])
    ids = [token for token in ids if token < num_valid][:TOKENS]
    return ids if len(set(ids)) >= LEAST_VARIETY else []


@torch.no_grad()
def predict(model: Any, text: list[int], num_valid: int, context: int) -> Prediction:
    """With no `text`, the model is given random ids."""
    ids = (text or np.random.default_rng(0).integers(num_valid, size=TOKENS).tolist())[:context]
    pieces = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].split(AT_ONCE)
    best = [piece.topk(min(COMPARED, piece.shape[-1] - 1)).indices for piece in pieces]
    return Prediction(ids, torch.cat(best), torch.cat(list(map(_grouped, pieces, best))))


def divergence(bundle: Bundle, cache_type: str, expected: Prediction) -> float:
    """The mean KL divergence of the bundle's program from the prediction, with a cache of this type."""
    setup = Setup(1, torch.get_num_threads(), logits=True, low_memory=True, cache=Caching(kv_cache=cache_type))
    batch, found = Batch(NATIVE, bundle, setup), []
    for start in range(0, len(expected.ids), AT_ONCE):
        chunk = expected.ids[start : start + AT_ONCE]
        logits = batch.run(range(1), [chunk], targets=[chunk])[SCORED_LOGITS][0]
        found.append(_grouped(torch.from_numpy(logits), expected.best_ids[start : start + AT_ONCE]))
    return float((expected.logprobs.exp() * (expected.logprobs - torch.cat(found))).sum(-1).mean())


def choose_cache_type(bundle: Bundle, expected: Prediction) -> None:
    """Record float16 in the manifest if it adds little to what rounding the activations has cost already."""
    program = bundle.manifest.program
    if program and divergence(bundle, "float16", expected) - divergence(bundle, "float32", expected) < MAX_ADDED_KL:
        write_manifest(bundle.path, replace(bundle.manifest, program=replace(program, kv_cache="float16")))
