"""From traced modules to the graph files of a bundle: `model.onnx`, and a variant tuned for ONNX Runtime."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from qsample.bundle import MODEL, PORTABLE
from qsample.exporter.passes.editing import weight
from qsample.exporter.passes.grouped_attention import fuse_attention
from qsample.exporter.passes.in_place_state import update_state_in_place
from qsample.exporter.passes.join import declare_signature, join
from qsample.exporter.passes.linears import lower_linears, mark_linears, pack_linears
from qsample.exporter.passes.norms import fuse_norms
from qsample.exporter.passes.plain_attention import spell_out_attention
from qsample.exporter.passes.quantized import Table, find_quantized, lower_for_onnxruntime, lower_standard
from qsample.exporter.passes.sink import sink_into_subgraphs
from qsample.exporter.passes.tidy import tidy
from qsample.exporter.passes.widen import widen
from qsample.exporter.quantize.rounding import Quantized
from qsample.exporter.recorder import record
from qsample.nn import Sampler
from qsample.signature import Signature

Files = dict[str, tuple[str, ...]]
OPSET = 24
TUNED = "onnxruntime"
FILES = {PORTABLE: MODEL, TUNED: "model.onnxruntime.onnx"}
# Rows that take the dense path at once. An accelerator wants many; a CPU wants one, so that no other row pays.
LANES = {PORTABLE: 64, TUNED: 1}
INLINE_BYTES = 1 << 17  # smaller tensors stay in the graph's own file
PAGE = 1 << 12  # weights start on page boundaries, so that a runtime can map them


class Traced(NamedTuple):
    """The model's half of the graph, after the rewrites that every variant shares."""

    model: ir.Model
    quantized: Table


def prepare(model: ir.Model, quantized: Mapping[int, Quantized]) -> Traced:
    mark_linears(model)
    tidy(model)
    table = find_quantized(model, quantized)
    pack_linears(model, table)
    return Traced(model, table)


def write_graphs(folder: Path, decoder: Traced | None, sampler: Sampler, signature: Signature) -> Files:
    """Write each variant, of the sampler alone if there is no `decoder`. Returns the files that each one reads."""
    if decoder is not None:
        _move_weights(decoder.model, folder / "model.weights", skip=decoder.quantized)
    graphs = {}
    for variant, name in FILES.items():
        model = record(sampler, {}, opset=OPSET, lanes=LANES[variant])
        if variant == TUNED:
            update_state_in_place(model)
            sink_into_subgraphs(model)
        if decoder is not None:
            tail, model = model, (_tuned if variant == TUNED else _portable)(decoder.model.clone(), decoder.quantized)
            join(model, model.graph.outputs[0], tail)
            _move_weights(model, (folder / name).with_suffix(".data"))
        declare_signature(model, signature.in_float32() if variant == TUNED else signature)
        model.producer_name, model.producer_version = "qsample", None
        ir.save(model, folder / name)
        tensors = [value.const_value for value in model.graph.initializers.values()]
        graphs[variant] = (name, *sorted({str(t.location) for t in tensors if isinstance(t, ir.ExternalTensor)}))
    return graphs


def _portable(model: ir.Model, quantized: Table) -> ir.Model:
    spell_out_attention(model)
    lower_standard(model, quantized)
    lower_linears(model, for_onnxruntime=False)
    return model


def _tuned(model: ir.Model, quantized: Table) -> ir.Model:
    lower_for_onnxruntime(model, quantized)
    widen(model)
    fuse_norms(model)
    fuse_attention(model)
    lower_linears(model, for_onnxruntime=True)
    return model


def _move_weights(model: ir.Model, path: Path, skip: Container[str] = ()) -> None:
    """Stream the large tensors that are still in memory to `path`, one at a time, and point the graph at them."""
    for name, value in model.graph.initializers.items():
        tensor = weight(value)
        if tensor.nbytes < INLINE_BYTES or isinstance(tensor, ir.ExternalTensor) or name in skip:
            continue
        with path.open("ab") as file:
            file.write(bytes(-file.tell() % PAGE))
            offset = file.tell()
            tensor.tofile(file)  # type: ignore[attr-defined]
        value.const_value = ir.ExternalTensor(
            path.name,
            offset,
            tensor.nbytes,
            tensor.dtype,
            shape=ir.Shape(tensor.shape.numpy()),
            name=name,
            base_dir=path.parent,
        )
