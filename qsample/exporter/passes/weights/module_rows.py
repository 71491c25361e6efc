"""Which of the checkpoint's modules each matrix's rows came from, so that an adapter can be added to a program.

A module is named only if its own weight is multiplied, or looked up, just as the checkpoint has it.
"""

from collections.abc import Sequence

import onnx_ir as ir

from qsample.exporter.editing import MODULE, inputs, nodes, size
from qsample.exporter.passes.weights.quantized import ORIGIN, PARTS

_KEY = "qsample.module_rows"  # of a graph's `meta`
Rows = list[tuple[str | None, int]]  # a matrix's modules from the top down, each with its number of rows


def note_module_rows(model: ir.Model, products: Sequence[Sequence[ir.Node]]) -> None:
    """`products` are the model's `Linear` nodes, in the groups that are about to be packed."""
    found = [("linear", group[0], [_rows(node, inputs(node)[1]) for node in group]) for group in products]
    for node in nodes(model.graph, "Gather"):
        if (table := inputs(node)[0]).is_initializer() and len(table.shape or ()) == 2:
            found.append(("lookup", node, [_rows(node, table)]))
    noted: dict[str, Rows] = {}
    unclear: set[str | None] = set()
    for kind, node, rows in found:
        if (earlier := noted.setdefault(_place(kind, node, sum(count for _, count in rows)), rows)) != rows:
            unclear |= {name for name, _ in (*earlier, *rows)}
    clear = {
        place: [(None if name in unclear else name, count) for name, count in rows] for place, rows in noted.items()
    }
    model.graph.meta[_KEY] = clear


def module_rows(model: ir.Model, kind: str, node: ir.Node, matrix: ir.Value) -> Rows:
    """The modules of the matrix of a node that passes have made from a product or a lookup, and whose place it has."""
    return model.graph.meta.get(_KEY, {}).get(_place(kind, node, size(matrix, 0)), [])


def _place(kind: str, node: ir.Node, rows: int) -> str:
    return f"{kind} {node.metadata_props.get(MODULE)} {rows}"


def _rows(node: ir.Node, matrix: ir.Value) -> tuple[str | None, int]:
    module, origin = node.metadata_props.get(MODULE), matrix.meta.get(ORIGIN)
    is_tied = len({user.op_type == "Gather" for user in matrix.consumers()}) == 2  # then it has only one of its names
    is_own = origin is not None and origin.expert is None and (is_tied or origin.parameter == f"{module}.weight")
    is_coarse = node.op_type != "Gather" and any(part.coarse is not None for part in matrix.meta.get(PARTS, ()))
    return module if is_own and not is_coarse else None, size(matrix, 0)
