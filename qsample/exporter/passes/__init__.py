"""Graph rewrites on onnx_ir, one a file. A pass changes a model in place, and returns how many times it fired."""

import json
from collections.abc import Callable, Iterable

import onnx_ir as ir

Pass = Callable[[ir.Model], int]
COUNTS = "qsample.passes"  # the metadata in which a graph keeps those numbers, by the name of the pass


def counts_of(model: ir.Model) -> dict[str, int]:
    return json.loads(model.metadata_props.get(COUNTS, "{}"))


def add_counts(model: ir.Model, more: dict[str, int]) -> None:
    counts = counts_of(model)
    for name, count in more.items():
        counts[name] = counts.get(name, 0) + count
    model.metadata_props[COUNTS] = json.dumps(counts)


def apply(passes: Iterable[Pass], model: ir.Model) -> None:
    for each in passes:
        add_counts(model, {each.__name__: each(model)})
