"""How often a text changes with the shape of its steps: python -m tests.runtime.measure_changes BUNDLE BACKEND"""

import sys
from dataclasses import replace
from importlib.resources import files

from qsample import LLM, SamplingParams

PROMPTS, TOKENS = 32, 48
CHAT = SamplingParams(temperature=0.8, top_k=50, top_p=0.95, repetition_penalty=1.1, max_tokens=TOKENS, ignore_eos=True)


def main(bundle, backend):
    words = (files("qsample") / "exporter" / "prose.txt").read_text(encoding="utf-8").split()
    prompts = [" ".join(words[24 * index :][:24]) for index in range(PROMPTS)]
    one, eight = (LLM(bundle, backend=backend, slots=slots) for slots in (1, 8))

    greedy = replace(CHAT, temperature=0)
    twice = sum(one.generate(prompt, greedy)[0].text != one.generate(prompt, greedy)[0].text for prompt in prompts)
    print(f"greedy, asked a second time: {twice} of {PROMPTS} changed")

    seeded = [replace(CHAT, seed=seed) for seed in range(PROMPTS)]
    pairs = zip(one.generate(prompts, seeded), eight.generate(prompts, seeded), strict=True)
    print(f"seeded, 1 slot against 8: {sum(a.text != b.text for a, b in pairs)} of {PROMPTS} changed")


if __name__ == "__main__":
    main(*sys.argv[1:])
