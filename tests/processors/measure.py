"""What each processor costs, in interleaved rounds: python -m tests.processors.measure BUNDLE [BACKEND]"""

import statistics
import sys
import tempfile
import time

import numpy as np

from qsample import LLM, LogitsSampler, SamplingParams, export_sampler
from qsample.exporter.cache_type import PROSE

SLOTS, TOKENS, ROUNDS = 16, 64, 9
CHAT = {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "repetition_penalty": 1.1}
KINDS = {
    "off": {},
    "dry": {"dry_multiplier": 0.8},
    "repeat_last_n": {"repeat_last_n": 64},
    "top_n_sigma": {"top_n_sigma": 1.0},
    "typical_p": {"typical_p": 0.9},
    "xtc": {"xtc_probability": 0.5},
}


def interleaved(timers, rounds):
    """Each timer's seconds in each round."""
    names, seconds = list(timers), {name: [] for name in timers}
    for turn in range(rounds):
        for name in np.roll(names, -turn).tolist():
            seconds[name].append(timers[name](turn))
    return {name: np.array(each) for name, each in seconds.items()}


def generating(llm, words):
    def timer(kind):
        def run(turn):
            params = [
                SamplingParams(seed=SLOTS * turn + slot, max_tokens=TOKENS, ignore_eos=True, **CHAT | kind)
                for slot in range(SLOTS)
            ]
            start = time.perf_counter()
            llm.generate(prompts, params)
            return time.perf_counter() - start

        return run

    prompts = [" ".join(words[8 * slot :][:8]) for slot in range(SLOTS)]
    timer(KINDS["dry"])(0)
    seconds = interleaved({name: timer(kind) for name, kind in KINDS.items()}, ROUNDS)
    print(f"off: {SLOTS * TOKENS / np.median(seconds['off']):.0f} tokens/s")
    for name in list(KINDS)[1:]:
        ratios = seconds["off"] / seconds[name]
        print(f"{name}: {np.median(ratios):.3f} of that speed ({ratios.min():.3f} to {ratios.max():.3f})")


def by_length(folder, ids, vocab):
    """DRY in the sampler alone, after prose, and after one token over and over, which has the most matches."""
    sampler = LogitsSampler(export_sampler(vocab, folder), threads=1)
    logits = np.random.default_rng(0).standard_normal((1, vocab), np.float32) * 3

    def timer(prompt):
        def run(_):
            sampler.admit(0, SamplingParams(**CHAT | KINDS["dry"]), prompt)
            start = time.perf_counter()
            sampler.step(logits)
            return time.perf_counter() - start

        return run

    for title, source in (("prose", ids), ("one token", [7])):
        timers = {length: timer(np.resize(source, length).tolist()) for length in (128, 512, 2048, 8192)}
        times = {length: statistics.median(each) for length, each in interleaved(timers, 101).items()}
        print(title, ", ".join(f"{length} tokens: {each * 1e6:.0f} µs" for length, each in times.items()))


def main(bundle, backend="auto"):
    text, llm = PROSE.read_text("utf-8"), LLM(bundle, backend=backend, slots=SLOTS, prefix_cache=False)
    generating(llm, text.split())
    with tempfile.TemporaryDirectory() as folder:
        by_length(folder, llm._runner.preparation.tokenizer.encode(text), llm._runner.manifest.vocab_size)


if __name__ == "__main__":
    main(*sys.argv[1:])
