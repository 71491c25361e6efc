"""Speculation against plain decoding. It needs real text, and a model that can follow it."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from qsample.bench import logits
from qsample.bench.harness import Bench, Entry, Load
from qsample.bench.models import SMOLLM2, Model
from qsample.bench.rounds import OURS, RATE, Cell
from qsample.bundle import Bundle
from qsample.runtime.runner import DEFAULT_DRAFTS

LARGER = "smollm2-360m"
NEW_TOKENS = 128
LOOKUP_ROUNDS = 3  # a multiple of the usual rounds: these are short, and on free text the difference is small
CODE = '''def summarise(orders):
    """Add up each customer's orders, and note the largest."""
    totals = {}
    largest = {}
    for order in orders:
        name = order["customer"]
        amount = order["price"] * order["quantity"]
        if order["status"] == "cancelled":
            continue
        totals[name] = totals.get(name, 0) + amount
        largest[name] = max(largest.get(name, 0), amount)
    report = []
    for name in sorted(totals):
        report.append({"customer": name, "total": totals[name], "largest": largest[name]})
    return report
'''
# What the user asks, and how the reply begins: so small a model needs the start to stay on the task.
TASKS = {
    "editing code": (
        f"Rename this function to summarize, and change nothing else.\n```python\n{CODE}```",
        "```python\ndef summarize(",
    ),
    "free text": ("Write a story about a lighthouse keeper who finds a map.", ""),
}


def speculation(bench: Bench) -> Iterator[Cell]:
    model = bench.models[0][0]
    if not logits.can_read(model) or (model.bundle and not Bundle(model.bundle).manifest.options.speculative_tokens):
        return
    for task in TASKS:
        yield _cell(replace(bench, rounds=LOOKUP_ROUNDS * bench.rounds), "lookup", model, task, "lookup")
    if model.name == SMOLLM2:
        for task in TASKS:
            larger = replace(model, name=LARGER, checkpoint=LARGER)
            yield _cell(bench, f"drafted by {SMOLLM2}", larger, task, bench.ours.build(model))


def _cell(bench: Bench, drafter: str, model: Model, task: str, speculate: str | Path) -> Cell:
    def entry(speculate: str | Path | None, drafts: int = 0) -> Entry:
        seeds = itertools.count()  # so that both contenders get the same seed in a round
        return Entry(
            bench.ours._replace(generator=partial(bench.ours.generator, speculate=speculate, prefix_cache=False)),
            Load.even(1, 32, NEW_TOKENS),
            partial(bench.ours.build, speculative_tokens=drafts),
            lambda process, _: process.call("reply", *TASKS[task], next(seeds), NEW_TOKENS),
        )

    entries = {OURS: entry(speculate, DEFAULT_DRAFTS), "no speculation": entry(None)}
    title = f"{drafter}, {task}, {model.title}"
    return bench.run(Cell(title, RATE, against_itself=True), model, entries)
