"""Measure adapters on real SmolLM2: python -m tests.native.measure_adapters make|error|speed BUNDLE FOLDER.

`make` writes four adapters of rank 16 of each kind into FOLDER. `error` compares a batch of four of them and the base
with PEFT. `speed` gives that batch's speed as a share of the same batch's on a model that has no adapters.
"""

import json
import sys
import time
from itertools import product
from pathlib import Path

import numpy as np

from qsample import LLM, SamplingParams
from qsample.bundle import Bundle
from tests.native.measure import prose

TARGETS = {"all": "all-linear", "qv": ["q_proj", "v_proj"]}
KINDS = [f"{targets}-{dtype}" for targets, dtype in product(TARGETS, ("float32", "bfloat16"))]
PROMPT, OUTPUT = 48, 16  # tokens of each of five requests, whose prompts fit in one step
LEAST_ROUNDS, SECONDS = 3, 8  # of each kind


def adapters_of(folder, kind):
    return {f"{kind}-{seed}": Path(folder) / f"{kind}-{seed}" for seed in range(4)}


def make(bundle, folder):
    from tests.adapters import save_adapter

    for kind in KINDS:
        targets, dtype = kind.split("-")
        for seed, path in enumerate(adapters_of(folder, kind).values()):
            settings = {"target_modules": TARGETS[targets], "r": 16, "lora_alpha": 32}
            save_adapter(Bundle(bundle).manifest.source.model, path, seed, size=0.02, dtype=dtype, **settings)


def error(bundle, folder):
    from tests.adapters import peft_logprobs

    adapters = adapters_of(folder, KINDS[0])
    llm, names = LLM(bundle, adapters=adapters, prefix_cache=False), [*adapters, None]
    prompt = prose(llm, PROMPT)
    settings = {"seed": 0, "max_tokens": OUTPUT, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0}
    params = [SamplingParams(adapter=name, **settings) for name in names]
    batch, errors, changes = llm.generate([prompt] * len(names), params), [], []
    for name, done in zip(names, batch, strict=True):
        expected = peft_logprobs(Bundle(bundle).manifest.source.model, adapters.get(name), prompt + done.token_ids)
        errors.append(float(np.abs(expected - [*done.prompt_logprobs[1:], *done.logprobs]).max()))
        changes.append(float(np.abs(np.subtract(done.prompt_logprobs[1:], batch[-1].prompt_logprobs[1:])).max()))
    alone = [llm.generate(prompt, own)[0] for own in params]
    return {"largest errors": errors, "largest changes from the base": changes, "same bits alone": alone == batch}


def speed(bundle, folder, *kinds):
    plain = LLM(bundle, slots=5, prefix_cache=False)
    text, found = prose(plain, 5 * PROMPT), {}
    prompts = [text[start : start + PROMPT] for start in range(0, len(text), PROMPT)]

    def seconds(llm, names):
        """Of the step that reads the prompts, and of a step that decodes."""
        ends = [time.perf_counter()]
        llm._runner.worker.on_step = lambda: ends.append(time.perf_counter())
        llm.generate(
            prompts, [SamplingParams(adapter=name, seed=0, max_tokens=OUTPUT, ignore_eos=True) for name in names]
        )
        first, *later = np.diff(ends)
        return first, np.median(later)

    for kind in kinds or KINDS:
        adapters, rounds = adapters_of(folder, kind), []
        llm = LLM(bundle, slots=5, prefix_cache=False, adapters=adapters)
        end = time.monotonic() + SECONDS
        while len(rounds) < LEAST_ROUNDS or time.monotonic() < end:
            rounds.append([seconds(plain, [None] * 5), seconds(llm, [*adapters, None])])
        without, with_them = np.swapaxes(rounds, 0, 1)
        prefill, decode = np.median(without / with_them, 0).round(2).tolist()
        found[kind] = {"prefill": prefill, "decode": decode, "rounds": len(rounds)}
        found[kind]["ms a step without"] = round(1000 * float(np.median(without[:, 1])), 1)
    return found


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
