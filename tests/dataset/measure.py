"""The dataset command's speed against the bare engine's, and its memory at ten times the total.

python -m tests.dataset.measure throughput|memory BUNDLE TOTAL_TOKENS SLOTS
"""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

import pyarrow.parquet as pq

MAX_TOKENS, ROUNDS = 48, 3
BARE = """
import sys, qsample
bundle, slots, rows, most = sys.argv[1], *map(int, sys.argv[2:])
params = [qsample.SamplingParams(seed=seed, max_tokens=most, temperature=1, top_k=0, top_p=1) for seed in range(rows)]
qsample.LLM(bundle, slots=slots).generate([[]] * rows, params)
"""


def run(*arguments):
    """Seconds from start to exit, and peak MiB."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def command(bundle, total, slots, shard):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--total-tokens", total, "--shard-tokens", shard, "--max-tokens", MAX_TOKENS, "--slots", slots]
        flags += ["--seed", 0]
        return *run("-m", "qsample", "dataset", "--model", bundle, "-o", folder, *flags), len(
            pq.read_table(f"{folder}/data")
        )


def main(what, bundle, total, slots):
    total, shard = int(float(total)), int(float(total)) // 4
    if what == "memory":
        for each in (total, 10 * total):
            print(f"{each} tokens: {command(bundle, each, slots, shard)[1]:.0f} MiB")
        return
    ratios, rows = [], None
    for turn in range(ROUNDS):
        bare = run("-c", BARE, bundle, slots, rows, MAX_TOKENS) if turn % 2 else None  # they take turns to go first
        seconds, _, rows = command(bundle, total, slots, shard)
        ratios.append((bare or run("-c", BARE, bundle, slots, rows, MAX_TOKENS))[0] / seconds)
    print(f"{median(ratios):.2f} of the bare engine's throughput ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
