"""The logits that samplers are timed on, as [rows, V]."""

from importlib.resources import files

import numpy as np

from qsample.bench.models import Model
from qsample.bundle import TOKENIZER

ROWS, VOCAB = 64, 262144


def normal() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((ROWS, VOCAB), np.float32) * 3


def can_read(model: Model) -> bool:
    return not model.random and model.checkpoint is not None and (model.find().folder / TOKENIZER).is_file()


def real(model: Model) -> np.ndarray:
    """The model's logits as it reads English prose. They are far more peaked than random ones."""
    import torch
    import transformers
    from tokenizers import Tokenizer

    folder = model.find().folder
    text = (files("qsample") / "exporter" / "prose.txt").read_text(encoding="utf-8")
    ids = Tokenizer.from_file(str(folder / TOKENIZER)).encode(text).ids[: 2 * ROWS]
    with torch.inference_mode():
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return loaded(torch.tensor([ids])).logits[0, -ROWS:].numpy()
