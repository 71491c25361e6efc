"""What the examples' tests share: the requests that each must answer as `LLM` does, and what to install."""

import json
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
PROMPT = "Once upon a time"
CHAT = {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "repetition_penalty": 1.1, "seed": 7, "max_tokens": 16}
REQUESTS = {
    "greedy": (PROMPT, {"temperature": 0, "seed": 0, "max_tokens": 16}),
    "chat": (PROMPT, CHAT | {"presence_penalty": 0.5, "frequency_penalty": 0.5, "max_tokens": 48}),
    "64-bit seed": ("Café ☕ ", {"min_p": 0.05, "seed": 0xFEDC_BA98_7654_3211, "max_tokens": 16}),
    "three chunks, to the end of the context": ("0123456789" * 63, CHAT),
}
# For the scripted checkpoint, whose default is greedy: "A" leads to an EOS id that is not the first, "C" to NaN.
TO_EOS, TO_NAN = "A", "C"


def require(found, what):
    if not found:
        pytest.fail(f"{what} is missing: run {ROOT / '.ci' / 'system'}", pytrace=False)
    return found


def program(name):
    return require(shutil.which(name), name)


def arguments(settings):
    return [f"{name}={json.dumps(value)}" for name, value in settings.items()]
