"""The graph rewrites that several targets share, in folders by subject. A pass changes an onnx_ir model in place."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from qsample.exporter.editing import prune

Pass = Callable[[ir.Model], object]


def apply(passes: Iterable[Pass], model: ir.Model) -> None:
    """Run each pass in turn, and remove the nodes that it leaves unused."""
    for each in passes:
        each(model)
        prune(model)
