"""Measure the paged cache on real SmolLM2: python -m tests.native.measure memory|stall BUNDLE, or answer BUNDLE."""

import json
import sys
import time
from importlib.resources import files

import numpy as np
import psutil

from qsample import LLM, SamplingParams

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prose(llm, length):
    text = (files("qsample") / "exporter" / "prose.txt").read_text(encoding="utf-8")
    return np.resize(llm._runner.preparation.tokenizer.encode(text), length).tolist()


def memory(folder):
    """Megabytes that are resident once 256 slots are open, and the most that 64 samples of a prompt add to that."""
    llm, process = LLM(folder, slots=256), psutil.Process()
    llm.generate("Hello", SamplingParams(max_tokens=2))
    opened, resident = process.memory_info().rss, []
    llm._runner.worker.on_step = lambda: resident.append(process.memory_info().rss)
    llm.generate(prose(llm, 1500), SamplingParams(n=64, seed=0, max_tokens=8, ignore_eos=True))
    position_bytes = sum(group.page_bytes for group in llm._runner.worker.engine.batch.backend.pool.groups) / 128
    return {
        "open": opened / 1e6,
        "added": (max(resident) - opened) / 1e6,
        "64 caches": 64 * 1500 * position_bytes / 1e6,
    }


def stall(folder):
    """Milliseconds between the tokens of 16 slots, beside a prompt of 4,000 tokens, and those of its chunks alone."""
    llm, ends = LLM(folder, slots=17, prefix_cache=False), []
    runner, long = llm._runner, prose(llm, 4000)
    runner.worker.on_step = lambda: ends.append(time.perf_counter())
    rounds = []
    for _ in range(5):
        ends[:] = [time.perf_counter()]
        llm.generate(long, SamplingParams(max_tokens=1))
        alone = np.diff(ends[:16])
        with runner.running(runner.jobs([5, 6], SamplingParams(n=16, seed=0, max_tokens=2000, ignore_eos=True))):
            time.sleep(0.5)
            ends.clear()
            time.sleep(0.3)
            usual, first = np.median(np.diff(ends)), len(ends) - 1
            llm.generate(long, SamplingParams(max_tokens=1))
            gaps = np.diff(ends[first:])
            rounds.append([usual, *alone, *gaps[gaps > 3 * usual][-16:]])
        time.sleep(0.1)
    usual, *times = 1000 * np.min(rounds, 0)  # of each chunk, since noise only adds time
    return {"usual gap": usual, "slowest chunk alone": max(times[:16]), "longest gap": max(times[16:])}


def answer(folder):
    """A greedy answer to a prompt of 7,000 tokens, and how far its log-probabilities are from transformers'."""
    import torch
    import transformers

    llm = LLM(folder, slots=1)
    prompt = prose(llm, 7000)
    (done,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=32, ignore_eos=True, logprobs=0))
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + done.token_ids[:-1]]), logits_to_keep=32).logits[0]
    best, ids = logits.log_softmax(-1).max(-1)
    return {"same tokens": ids.tolist() == done.token_ids, "largest error": np.abs(best.numpy() - done.logprobs).max()}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
