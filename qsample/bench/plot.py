"""The results as an SVG: a bar for each cell, from 1x to its median ratio."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from qsample.bench.rounds import Cell

AHEAD, BEHIND, ITSELF, INK = "#2a7fc1", "#d9702a", "#9aa3ad", "#24292f"
TICKS = (0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 1000)


def plot(cells: Sequence[Cell], path: Path) -> None:
    figure = Figure(figsize=(10, 0.9 + 0.24 * len(cells)), layout="constrained")
    axes, ends = figure.subplots(), [1.0]
    for row, cell in enumerate(cells):
        ratios = cell.ratios(str(cell.best_peer))
        middle, low, high = median(ratios), min(ratios), max(ratios)
        colour = ITSELF if cell.against_itself else AHEAD if middle >= 1 else BEHIND
        axes.barh(row, middle - 1, left=1, height=0.65, color=colour)
        axes.plot([low, high], [row, row], color=INK, linewidth=0.8, marker="|", markersize=4)
        label = f"{middle:.2f}x {cell.best_peer}"
        axes.annotate(label, (max(high, 1), row), (5, 0), textcoords="offset points", va="center", fontsize=8)
        ends += [low, high]
    left, right = min(ends) / 1.1, max(ends) * max(2, (max(ends) / min(ends)) ** 0.4)  # with room for the labels
    ticks = [tick for tick in TICKS if left <= tick <= right]
    axes.set(xscale="log", xlim=(left, right), ylim=(len(cells) - 0.4, -0.6))
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks], fontsize=8)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(cells)), [cell.title for cell in cells], fontsize=8)
    axes.set_xlabel("qsample against the fastest peer (grey: against itself), median and range", fontsize=9)
    axes.axvline(1, color=INK, linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)
    # A white background keeps the plot readable on a dark page. The other settings make equal results give equal bytes.
    with matplotlib.rc_context({"svg.hashsalt": "qsample", "svg.fonttype": "none"}):
        figure.savefig(path, format="svg", facecolor="white", metadata={"Date": None})
