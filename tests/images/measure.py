"""The time to SmolVLM's first token, here and in transformers. Run it by hand, on a quiet machine.

Usage: python -m tests.images.measure INT8_BUNDLE [ROUNDS]
"""

import statistics
import sys
import time

import torch

from qsample import LLM, SamplingParams
from tests.images.models import SMOLVLM, Reference, drawn, user


def main(bundle, rounds="3"):
    llm = LLM(bundle, prefix_cache=False)
    contenders = {"qsample int8": lambda messages: llm.chat(messages, SamplingParams(temperature=0, max_tokens=1))}
    for dtype in (torch.bfloat16, torch.float32):
        reference = Reference(SMOLVLM, dtype)
        contenders[f"transformers {dtype}"] = lambda messages, reference=reference: reference.greedy(messages, 1)
    for run in contenders.values():  # loading, on the fewest tiles
        run([user(drawn(size=(400, 50)), "Describe the image.")])

    messages, seconds = [user(drawn(size=(1600, 1200)), "Describe the image.")], {name: [] for name in contenders}
    for _ in range(int(rounds)):
        for name, run in contenders.items():
            began = time.perf_counter()
            run(messages)
            seconds[name].append(time.perf_counter() - began)
    print(f"{len(llm.chat_prompt(messages))} tokens")
    for name, each in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(each, seconds["qsample int8"], strict=True)]
        print(f"{name}: {statistics.median(each):.2f} s, {min(ratios):.2f} to {max(ratios):.2f} times qsample's")


if __name__ == "__main__":
    main(*sys.argv[1:])
