"""Two stages against one process, and each rank's memory: python -m tests.split.measure WHOLE STAGED [SHARDED]

Every process has one thread. A rank's memory is how far its process's peak rises while it opens its back end with one
slot and takes a few short steps. Its libraries are loaded before that.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from qsample import LLM, SamplingParams
from qsample.backends import Group, Setup
from qsample.backends.split.rank import Rank, Work
from qsample.bench.isolated import Isolated
from qsample.bench.report import describe
from qsample.bench.rounds import OURS, RATE, Cell
from qsample.bundle import Bundle
from qsample.signature import Port

ROUNDS, SLOTS, PROMPT, OUTPUT = 7, 16, 32, 64
CHAT = {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "repetition_penalty": 1.1}


class Contender:
    def __init__(self, bundle):
        self.llm = LLM(bundle, slots=SLOTS, threads=1)

    def run(self, turn):
        prompts = np.random.default_rng(turn).integers(100, 20000, (SLOTS, PROMPT))
        start = time.perf_counter()
        self.llm.generate(prompts, SamplingParams(seed=turn, max_tokens=OUTPUT, ignore_eos=True, **CHAT))
        return {RATE: SLOTS * OUTPUT / (time.perf_counter() - start)}


class Weighed(Rank):
    def weigh(self, bundle, group):
        from qsample.backends.native import backend as native  # noqa: F401
        from qsample.backends.onnxruntime import (
            cut_session,  # noqa: F401
            gloo,  # noqa: F401
        )

        Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
        before = peak()
        self.open("native", bundle, Setup(1, threads=1, group=group))
        ports = (*bundle.manifest.signature.inputs, Port("mask_index", "int32", (1, 1), neutral=-1))
        inputs = {p.name: np.full([s if isinstance(s, int) else 1 for s in p.shape], p.neutral, p.dtype) for p in ports}
        inputs["num_tokens"][:] = 1
        for position in range(4):
            inputs["start_position"][:] = position
            self.step(Work([], range(1), inputs, {}), None)
        return peak() - before


def peak():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def weigh(folder):
    """For a bundle that is split one way, or not at all."""
    ranks = Bundle(folder).ranks
    processes, groups = [Isolated(Weighed) for _ in ranks], [None] * len(ranks)
    if ranks[0].manifest.options.tensor_parallel > 1:
        invitation = processes[0].call("invite", "native", "127.0.0.1")
        groups = [Group(shard, len(ranks), invitation, "127.0.0.1") for shard in range(len(ranks))]
    with ThreadPoolExecutor(len(ranks)) as pool:
        found = list(pool.map(lambda process, *given: process.call("weigh", *given), processes, ranks, groups))
    for process in processes:
        process.close()
    return found


def main(whole, *split):
    (total,) = weigh(whole)
    for folder in split:
        found = weigh(folder)
        shares = ", ".join(f"{each:.0f} MiB ({each * len(found) / total:.2f})" for each in found)
        print(f"{folder}: {shares}, of {total:.0f} MiB whole. In brackets is the multiple of an even share.")
    processes = {OURS: Isolated(Contender, split[0]), "one process": Isolated(Contender, whole)}
    timers = {name: partial(each.call, "run") for name, each in processes.items()}
    for timer in timers.values():
        timer(ROUNDS)
    print(describe(Cell(f"{SLOTS} slots", RATE).interleave(timers, ROUNDS)))
    for process in processes.values():
        process.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
