"""A green-list watermark (Kirchenbauer and others, 2023) as a processor, and its detector.

    qsample export --model smollm2 --processor examples/watermark.py:Watermark -o marked
    qsample generate --model marked --prompt "Once upon a time" --max-tokens 200 --extra watermark_bias=2 > story.txt
    python examples/watermark.py marked story.txt

The token before each position chooses a quarter of the vocabulary as green, and green tokens get a bias. Marked text
has more of them than chance gives, which anyone who has the key can count, with no model.
"""

import hashlib
import math
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from qsample.nn import LogitsProcessor

KEY = b"choose a secret of your own"  # whoever has the bundle can read the tables that it makes
PRIME = 4093  # so that every product below stays under 2**24, up to which every runtime's integers are exact
GREEN = PRIME // 4
THRESHOLD = 4.0  # unmarked text scores this much about once in 30,000 times


class Watermark(LogitsProcessor):
    settings = {"watermark_bias": 0.0}  # noqa: RUF012
    window = 1

    def __init__(self, key: bytes = KEY) -> None:
        super().__init__()
        numbers = torch.frombuffer(bytearray(hashlib.shake_256(key).digest(6 * 4 * PRIME)), dtype=torch.int32)
        self.tables = torch.nn.Buffer(numbers.long().view(6, PRIME) % PRIME)

    def is_green(self, previous: Tensor, token: Tensor) -> Tensor:
        slope, offset = self.hashed(previous, 0) % (PRIME - 1) + 1, self.hashed(previous, 2)
        return (slope * self.hashed(token, 4) + offset) % PRIME < GREEN

    def hashed(self, ids: Tensor, table: int) -> Tensor:
        high = torch.div(ids, PRIME, rounding_mode="trunc")
        return (self.tables[table][ids % PRIME] + self.tables[table + 1][high]) % PRIME

    def forward(self, logits: Tensor, recent: Tensor, watermark_bias: Tensor) -> Tensor:
        every_token = torch.arange(logits.shape[-1])
        return logits + watermark_bias * self.is_green(recent.clamp(min=0), every_token)


def score(ids: Sequence[int], key: bytes = KEY) -> float:
    """By how many standard deviations the green tokens exceed chance. A pair of tokens that recurs counts once."""
    pairs = torch.tensor(sorted(set(pairwise(ids))), dtype=torch.long).view(-1, 2)
    green, share = int(Watermark(key).is_green(pairs[:, 0], pairs[:, 1]).sum()), GREEN / PRIME
    return (green - share * len(pairs)) / math.sqrt(max(len(pairs), 1) * share * (1 - share))


if __name__ == "__main__":
    bundle, text = map(Path, sys.argv[1:])
    tokenizer = Tokenizer.from_file(str(bundle / "tokenizer.json"))
    found = score(tokenizer.encode(text.read_text(encoding="utf-8"), add_special_tokens=False).ids)
    print(f"{'marked' if found > THRESHOLD else 'not marked'} (score {found:.1f})")
