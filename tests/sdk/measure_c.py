"""`python -m tests.sdk.measure_c QSAMPLE_RUN BUNDLE LLAMA_BENCH`: the C library's speed, start and memory.

BUNDLE is SmolLM2-135M in int8. LLAMA_BENCH is llama.cpp's `llama-bench`, which gets the same model in Q8_0.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from qsample import LLM, SamplingParams
from qsample.bench.gguf_file import write_gguf
from qsample.bench.rounds import OURS, PEAK, RATE, SECONDS, Cell
from qsample.store import checkpoint

PROMPT, TOKENS, ROUNDS = "Once upon a time", 256, 9
SETTINGS = {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "seed": 1}


def peak(command):
    """By GNU time, since a child's own figure would count the memory of the process that started it."""
    report = subprocess.run(["/usr/bin/time", "-f", "%M", *command], capture_output=True, text=True, check=True).stderr
    return {PEAK: int(report.split()[-1]) / 1024}


def main(program, bundle, llama_bench):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    command, llm = [program, "--model", bundle, "--prompt", PROMPT, "--ignore-eos", *flags], LLM(bundle)

    def in_c(_):
        done = subprocess.run([*command, f"--max-tokens={TOKENS}"], capture_output=True, text=True, check=True)
        return {RATE: float(re.search(r"([\d.]+) tokens/s", done.stderr)[1])}

    def in_python(_):
        times = []
        for tokens in (1, TOKENS):
            began = time.perf_counter()
            llm.generate(PROMPT, SamplingParams(max_tokens=tokens, ignore_eos=True, **SETTINGS))
            times.append(time.perf_counter() - began)
        return {RATE: (TOKENS - 1) / (times[1] - times[0])}

    def start(_):
        began = time.perf_counter()
        subprocess.run([*command, "--max-tokens=1"], capture_output=True, check=True)
        return {SECONDS: time.perf_counter() - began}

    in_python(0)
    cells = [
        Cell("Decoding", RATE).interleave({OURS: in_c, "LLM": in_python}, ROUNDS),
        Cell("From the command to its exit, with one token", SECONDS).interleave({OURS: start}, ROUNDS),
    ]
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(checkpoint.find("smollm2"), "int8", Path(folder, "model.gguf"))
        theirs = [llama_bench, "-m", Path(folder, "model.gguf"), "-p", "0", "-n", str(TOKENS), "-r", "1"]
        contenders = {OURS: lambda _: peak([*command, f"--max-tokens={TOKENS}"]), "llama.cpp": lambda _: peak(theirs)}
        cells.append(Cell("Memory", PEAK).interleave(contenders, 3))
    for cell in cells:
        print(f"{cell.title}, in {cell.unit}")
        for name, samples in cell.samples.items():
            figures = [sample[cell.unit] for sample in samples]
            print(f"  {name}: {median(figures):.3f} ({min(figures):.3f} to {max(figures):.3f})")
            if name != OURS:
                ratios = cell.ratios(name)
                print(f"  ratio: {median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
