"""Let ONNX Runtime update the penalty state without copying it.

A scatter is in place there when its input and output are one buffer, but the graph clears the reset rows first, and
that is a copy at every step. Here one ScatterND does both: an `If` hands it whole rows when a row resets, and single
entries otherwise.
"""

import onnx_ir as ir

from qsample.exporter.editing import Builder, inputs, replace
from qsample.nn.history import History


def update_state_in_place(model: ir.Model) -> None:
    graph = model.graph
    given = {value.name: value for value in graph.inputs}
    writes = [_first_write(given[f"{name}_state"]) for name in History._fields]
    index = inputs(writes[0][0])[1]  # [B, S], the same for every buffer

    add = Builder(graph, writes[-1][0])
    slots = add("Unsqueeze", add("Range", 0, add("Gather", add("Shape", index), 0), 1), [1])  # [B, 1]
    rows, entries = (ir.Graph([], [], nodes=[], name=f"write_{name}") for name in ("rows", "entries"))
    in_rows, in_entries = Builder(rows), Builder(entries)
    rows.outputs.append(in_rows("Identity", slots))
    pairs = [in_entries("Expand", slots, in_entries("Shape", index)), index]
    entries.outputs.append(in_entries("Concat", *(in_entries("Unsqueeze", x, [2]) for x in pairs), axis=2))
    for scatter, clearing in writes:
        new = inputs(scatter)[2]
        rows.outputs.append(in_rows("ScatterElements", in_rows(clearing.op_type, *clearing.inputs), index, new, axis=1))
        entries.outputs.append(in_entries("Identity", new))
    for branch in (rows, entries):
        for value, like in zip(branch.outputs, [index, *(s.outputs[0] for s, _ in writes)], strict=True):
            value.type = like.type

    resets = add("Cast", given["reset"], to=int(ir.DataType.INT32))
    any_reset = add("Cast", add("ReduceMax", resets, keepdims=0), to=int(ir.DataType.BOOL))
    where, *updates = add.many("If", 1 + len(writes), any_reset, then_branch=rows, else_branch=entries)
    for (scatter, clearing), update in zip(writes, updates, strict=True):
        replace(scatter.outputs[0], add("ScatterND", inputs(clearing)[0], where, update))
    graph.sort()


def _first_write(state: ir.Value) -> tuple[ir.Node, ir.Node]:
    """The scatter that records a step's tokens in `state`, and the node that clears the reset rows for it."""
    (clearing,) = (node for node in state.consumers() if node.op_type != "GatherElements")
    (scatter,) = clearing.outputs[0].consumers()
    return scatter, clearing
