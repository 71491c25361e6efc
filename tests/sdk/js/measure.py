"""The package's speed in Node against that of `LLM` on ONNX Runtime's stock kernels, in interleaved rounds.

python -m tests.sdk.js.measure BUNDLE [THREADS]
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from qsample import LLM, SamplingParams
from tests.sdk.js.scripts import install_packed, script, write_package

ROUNDS = 5
SETTINGS = {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "max_tokens": 64, "ignore_eos": True}
PROMPTS = ["Tell me about tea.", "The kettle is on. " * 200 + "Tell me about tea."]


def in_python(llm, messages, settings):
    """The text, and the tokens a second after the first. The second run finds all but a token of its prompt cached."""
    llm.chat(messages, SamplingParams(**settings | {"max_tokens": 1}))
    start = time.perf_counter()
    (done,) = llm.chat(messages, SamplingParams(**settings))
    return {"text": done.text, "rate": len(done.token_ids) / (time.perf_counter() - start)}


def main(bundle, threads=None):
    threads = int(threads or len(os.sched_getaffinity(0)))
    llm = LLM(bundle, backend="onnxruntime", slots=1, threads=threads)
    with tempfile.TemporaryDirectory() as folder:
        project = install_packed(write_package(Path(folder, "package")), Path(folder, "project"))
        with script("in_node.mjs", project / "node_modules" / "qsample") as node:
            node("open", bundle, {"threads": threads})
            for prompt in PROMPTS:
                messages, rates = [{"role": "user", "content": prompt}], []
                for seed in range(ROUNDS + 1):
                    settings = SETTINGS | {"seed": seed}
                    ours, theirs = node("time", bundle, messages, settings), in_python(llm, messages, settings)
                    assert ours["text"] == theirs["text"], f"the texts differ at the seed {seed}"
                    rates.append((ours["rate"], theirs["rate"]))
                report(len(llm.chat_prompt(messages)), rates[1:])  # the first round only warms them up


def report(prompt_length, rates):
    ratios = [ours / theirs for ours, theirs in rates]
    ours, theirs = map(median, zip(*rates, strict=True))
    print(f"After {prompt_length} tokens: Node {ours:.1f} tokens/s, Python {theirs:.1f}.", end=" ")
    print(f"The ratio is {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}).")


if __name__ == "__main__":
    main(*sys.argv[1:])
