"""Token sequences to calibrate on: the user's text, or text that the model samples itself."""

from typing import Any

import torch
from torch import Tensor

from qsample.errors import QsampleError

SEQUENCES, LENGTH = 48, 128
MIN_TOKENS = 512
PIECE = 32 * LENGTH  # how many characters of a long text are read for each sequence


def from_text(text: str, name: str, tokenizer: Any, context: int) -> Tensor:
    """Calibration sequences cut from `text` at evenly spread offsets."""
    if tokenizer is None:
        raise QsampleError(f"cannot calibrate on {name}: the checkpoint has no tokenizer")
    start = tokenizer("").input_ids  # BOS, if the model uses one
    if len(text) > SEQUENCES * PIECE:  # tokenizing takes 200 bytes a character
        starts = (index * (len(text) - PIECE) // (SEQUENCES - 1) for index in range(SEQUENCES))
        text = "\n".join(text[start : start + PIECE] for start in starts)
    ids = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids
    if len(ids) < MIN_TOKENS:
        raise QsampleError(f"{name} has {len(ids)} tokens; calibration needs at least {MIN_TOKENS}")
    width = min(LENGTH, context) - len(start)
    offsets = torch.linspace(0, len(ids) - width, min(SEQUENCES, len(ids) // width)).long().tolist()
    return torch.tensor([start + ids[offset : offset + width] for offset in offsets])


@torch.no_grad()
def from_model(model: Any, tokenizer: Any, num_valid: int, context: int) -> Tensor:
    """Calibration sequences that the model samples itself, each from a random first token, with a fixed seed."""
    generator = torch.Generator().manual_seed(0)
    start = [] if tokenizer is None else tokenizer("").input_ids
    first = torch.randint(num_valid // 2, (SEQUENCES, 1), generator=generator)  # low ids are the common tokens
    ids = fresh = torch.cat([torch.tensor(start, dtype=torch.long).expand(SEQUENCES, -1), first], 1)
    cache = None
    while ids.shape[1] < min(LENGTH, context):
        output = model(input_ids=fresh, use_cache=True, cache=cache)
        cache = output.cache
        likely, tokens = output.logits[:, -1, :num_valid].float().topk(min(100, num_valid))
        fresh = tokens.gather(1, torch.multinomial(likely.softmax(-1), 1, generator=generator))
        ids = torch.cat([ids, fresh], 1)
    return ids
