"""Seeded text of the kinds on which two tokenizers tend to differ."""

import random
from collections.abc import Sequence

FIXED = (
    "",
    "Hello there, it's 1234567 o'clock. WE'LL see!\r\n\r\n\tdef f(x):\n        return x_1/2  ",
    "a  \n\n  1234 x",
    " caf\u00e9 cafe\u0301 q\u0323\u0307\u0316 \u1112\u1161\u11ab \u212b \ufb01 \u2460\u00b2 I'\u017f",
    "\u6771\u4eac\u306f \u041c\u0438\u0440 \u0645\u0631\u062d\u0628\u0627 \u0928\u092e\u0938\u094d\u0924\u0947 \u0663",
    "\U0001f600\U0001f469\u200d\U0001f4bb \U0001fae9\u00a0\u180e\u2003\x1c\x85 \u2581 \U00011935\U00011930\u1df6\u0316",
)
_FRAGMENTS = (
    *(" ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "\u2028", "\x1f", "\u200b"),
    *("the", "Hello", "there", "camelCase", "HTTP", "a", "'s", "'T", "'Re", "'ll", "\u2019s", "'"),
    *("0", "12", "2024", "3.14159", ".", ",", "!?", "...", "/", "<", ">", "|", "_", '"', "\\", "&", "{{", "\u2581"),
)
_BLOCKS = (
    *((0x1, 0x7F), (0x80, 0x24F), (0x300, 0x36F), (0x370, 0x6FF), (0x900, 0xEFF), (0x1100, 0x11FF), (0x1AB0, 0x1FFF)),
    *((0x2000, 0x2BFF), (0x3000, 0x33FF), (0x4E00, 0x9FFF), (0xA000, 0xD7FF), (0xF900, 0xFFFF), (0x10000, 0x1EFFF)),
    *((0x1F300, 0x1FAFF), (0x20000, 0x10FFFF)),
)


def passage(generator: random.Random, tokens: Sequence[str] = ()) -> str:
    """A few words, spaces and characters of any script, with some of `tokens`, whole or cut short."""
    parts = []
    for _ in range(generator.randint(1, 16)):
        kind = generator.random()
        if kind < 0.15 and tokens:
            parts.append(generator.choice(tokens)[: generator.choice((None, None, None, -1, 2))])
        elif kind < 0.4:
            block = generator.choice(_BLOCKS)
            parts += [chr(generator.randint(*block)) for _ in range(generator.randint(1, 3))]
        else:
            parts.append(generator.choice(_FRAGMENTS))
    return "".join(parts)
