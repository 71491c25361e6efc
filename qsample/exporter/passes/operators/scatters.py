"""Write a processor's scatters as selections, one column of indices at a time.

TensorRT has no scatter that adds or compares. On WebGPU a scatter may first copy a buffer, which a replay skips.
"""

import numpy as np
import onnx_ir as ir

from qsample.exporter.editing import inputs, replace, to_rewrite

MOST_COLUMNS = 64


def spell_out_reductions(model: ir.Model) -> None:
    spell_out_scatters(model, only_reductions=True)


def spell_out_scatters(model: ir.Model, only_reductions: bool = False) -> None:
    for add, node in to_rewrite(model, "ScatterElements"):
        (result, index, updates), reduction = inputs(node), node.attributes.get_string("reduction", "none")
        width, count = (each.shape[-1] if each.shape else None for each in (result, index))
        is_along_rows = node.attributes.get_int("axis", 0) in (-1, len(result.shape or ()) - 1)
        if not (is_along_rows and isinstance(width, int) and isinstance(count, int) and count <= MOST_COLUMNS):
            continue
        if only_reductions and reduction == "none":
            continue
        places = add.constant(np.arange(width, dtype=(index.dtype or ir.DataType.INT64).numpy()))
        for column in range(count):
            at, new = (add("Slice", each, [column], [column + 1], [-1]) for each in (index, updates))
            new = new if reduction == "none" else add(reduction.capitalize(), result, new)
            result = add("Where", add("Equal", at, places), new, result)
        replace(node.outputs[0], result)
