"""The results as lines, a Markdown table and JSON."""

import json
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

from qsample.bench.rounds import ACCEPTED, BANDWIDTH, FIRST_TOKEN, HOPELESS, HOST_BYTES, OURS, PEAK, STEP, Cell, Sample
from qsample.errors import QsampleError
from qsample.staging import staged_file

FORMAT_VERSION = 1
DETAILS = (STEP, FIRST_TOKEN, PEAK, HOST_BYTES, BANDWIDTH, ACCEPTED)


@dataclass
class Report:
    conditions: dict[str, Any]  # command, hardware, versions and the like
    cells: list[Cell] = field(default_factory=list)

    def write(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise QsampleError(f"cannot write to {folder}: {error.strerror}") from error
        for name, text in {"bench.json": self.json(), "bench.md": self.markdown()}.items():
            with staged_file(folder / name) as partial:
                partial.write_text(text, encoding="utf-8")
        if find_spec("matplotlib") and (compared := [cell for cell in self.cells if cell.best_peer]):
            from qsample.bench.plot import plot

            with staged_file(folder / "bench.svg") as partial:
                plot(compared, partial)

    def json(self) -> str:
        cells = [
            asdict(cell)
            | {"medians": {name: cell.medians(name) for name in cell.samples}, "best_peer": cell.best_peer}
            | {"ratios": cell.ratios(cell.best_peer) if cell.best_peer else []}
            for cell in self.cells
        ]
        rule = f"a peer over {HOPELESS}x slower than the best peer in a cell's first round sits out its other rounds"
        content = {"format_version": FORMAT_VERSION, **self.conditions, "dropped": rule, "cells": cells}
        return json.dumps(content, indent=1) + "\n"

    def markdown(self) -> str:
        lines = [f"- {name}: {_plainly(value)}" for name, value in self.conditions.items()]
        lines += ["", "A ratio is how many times better qsample was: the median of the rounds, and their range.", ""]
        lines += [_row("Work", "Ratio", "Against", "Medians"), "|---|--:|---|---|"]
        lines += [_row(cell.title, _ratio(cell), cell.best_peer or "", _medians(cell)) for cell in self.cells]
        details = [
            _row(cell.title, name, *(_detail(figures, key) for key in DETAILS), cell.notes.get(name, ""))
            for cell in self.cells
            for name in cell.samples
            if PEAK in (figures := cell.medians(name))
        ]
        if details:
            head = _row("Work", "Contender", *DETAILS, "Settings")
            lines += ["", head, "|---|---|" + "--:|" * len(DETAILS) + "---|", *details]
        absences = {f"- {name} is absent: {why}": None for cell in self.cells for name, why in cell.absent.items()}
        return "\n".join([*lines, "", *absences]).rstrip() + "\n"


def describe(cell: Cell) -> str:
    lines = [f"{cell.title}: {_medians(cell)}" + (f"; {_ratio(cell)} {cell.best_peer}" if cell.best_peer else "")]
    for name in cell.samples:
        if PEAK in (figures := cell.medians(name)):
            parts = [f"{_number(figures[key])} {key}" for key in DETAILS if key in figures]
            lines.append(f"    {name}: {', '.join(filter(None, [*parts, cell.notes.get(name)]))}")
    return "\n".join([*lines, *(f"    {name} is absent: {why}" for name, why in cell.absent.items())])


def _ratio(cell: Cell) -> str:
    if cell.best_peer is None:
        return ""
    ratios = cell.ratios(cell.best_peer)
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def _medians(cell: Cell) -> str:
    if OURS not in cell.samples:
        return "not measured"
    return ", ".join(f"{name} {_number(cell.medians(name)[cell.unit])}" for name in cell.samples) + f" {cell.unit}"


def _detail(figures: Sample, key: str) -> str:
    return _number(figures[key]) if key in figures else ""


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _plainly(value: Any) -> str:
    return ", ".join(f"{key} {item}" for key, item in value.items()) if isinstance(value, dict) else str(value)


def _row(*fields: str) -> str:
    return f"| {' | '.join(fields)} |"
