"""Convert between transformers' padded batches and `LLM`'s lists of ids."""

from typing import Any

import numpy as np
import torch

from qsample.compat.settings import Settings, eos_ids, pad_id
from qsample.errors import ParameterError


def as_matrix(name: str, value: Any) -> np.ndarray:
    try:
        matrix = np.array(value.tolist() if hasattr(value, "tolist") else value)
    except ValueError:
        raise ParameterError(f"the rows of {name} must have one length: pad them") from None
    if matrix.ndim != 2 or not matrix.size or matrix.dtype.kind not in "iubf" or (matrix % 1).any():
        raise ParameterError(f"{name} must be integers of shape [batch, length], got {value!r:.60}")
    return matrix.astype(np.int64)


def unpad(ids: np.ndarray, attention_mask: Any, settings: Settings) -> list[list[int]]:
    if attention_mask is not None:
        mask = as_matrix("attention_mask", attention_mask) != 0
    elif settings["pad_token_id"] in (None, *eos_ids(settings)):  # then padding cannot be told from text
        mask = np.ones(ids.shape, bool)
    else:
        mask = ids != pad_id(settings)
    if mask.shape != ids.shape:
        raise ParameterError(f"attention_mask must have the shape of input_ids, {ids.shape}, got {mask.shape}")
    if not mask.any(axis=1).all():
        raise ParameterError("attention_mask leaves a row of input_ids with no token")
    return [row[kept].tolist() for row, kept in zip(ids, mask, strict=True)]


def extend(ids: np.ndarray, outputs: list[list[int]], settings: Settings) -> np.ndarray:
    """A row for each output: its padded prompt, then the output, then padding."""
    pad = pad_id(settings)
    if (settings["num_beams"] or 1) > 1 and not pad:  # transformers' beam search takes the id 0 for no id
        pad = next(iter(eos_ids(settings)), 0)
    longest = max(map(len, outputs))
    tails = np.array([output + [pad] * (longest - len(output)) for output in outputs], np.int64)
    return np.concatenate([ids.repeat(len(outputs) // len(ids), axis=0), tails], axis=1)


def like(given: Any, matrix: np.ndarray) -> Any:
    if isinstance(given, np.ndarray):
        return matrix
    if isinstance(given, list | tuple):
        return matrix.tolist()
    return torch.from_numpy(matrix).to(getattr(given, "device", "cpu"))
