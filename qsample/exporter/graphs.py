"""From traced modules to the graph files of a bundle: `model.onnx`, and a variant tuned for ONNX Runtime."""

from pathlib import Path

import onnx_ir as ir

from qsample.bundle import MODEL, PORTABLE
from qsample.exporter.passes.editing import weight
from qsample.exporter.passes.grouped_attention import fuse_attention
from qsample.exporter.passes.in_place_state import update_state_in_place
from qsample.exporter.passes.join import join, order
from qsample.exporter.passes.linears import lower_linears, mark_linears, pack_linears
from qsample.exporter.passes.norms import fuse_norms
from qsample.exporter.passes.sink import sink_into_subgraphs
from qsample.exporter.passes.tidy import tidy
from qsample.exporter.recorder import declare, record
from qsample.nn import Sampler
from qsample.signature import Signature

OPSET = 24
TUNED = "onnxruntime"
FILES = {PORTABLE: MODEL, TUNED: "model.onnxruntime.onnx"}
# Rows that take the dense path at once. An accelerator wants many; a CPU wants one, so that no other row pays.
LANES = {PORTABLE: 64, TUNED: 1}
INLINE_BYTES = 1 << 17  # smaller tensors stay in the graph's own file
PAGE = 1 << 12  # weights start on page boundaries, so that a runtime can map them


def prepare(decoder: ir.Model) -> None:
    """The rewrites that every variant shares."""
    mark_linears(decoder)
    tidy(decoder)
    pack_linears(decoder)


def write_graphs(
    folder: Path, decoder: ir.Model | None, sampler: Sampler, signature: Signature
) -> dict[str, tuple[str, ...]]:
    """Write each variant, of the sampler alone if there is no `decoder`. Returns the files that each one reads."""
    if decoder is not None:
        _move_weights(decoder, folder / "model.weights")
    graphs = {}
    for variant, name in FILES.items():
        model = record(sampler, {}, opset=OPSET, lanes=LANES[variant])
        if variant == TUNED:
            update_state_in_place(model)
            sink_into_subgraphs(model)
        if decoder is not None:
            tail, model = model, _lower(decoder.clone(), variant)
            join(model, model.graph.outputs[0], tail)
            _move_weights(model, (folder / name).with_suffix(".data"))
        order(model, [port.name for port in signature.graph_inputs], [port.name for port in signature.graph_outputs])
        for values, ports in (
            (model.graph.inputs, signature.graph_inputs),
            (model.graph.outputs, signature.graph_outputs),
        ):
            for value, port in zip(values, ports, strict=True):
                declare(value, port)
        model.producer_name, model.producer_version = "qsample", None
        ir.save(model, folder / name)
        tensors = [value.const_value for value in model.graph.initializers.values()]
        graphs[variant] = (name, *sorted({str(t.location) for t in tensors if isinstance(t, ir.ExternalTensor)}))
    return graphs


def _lower(model: ir.Model, variant: str) -> ir.Model:
    if variant == TUNED:
        fuse_norms(model)
        fuse_attention(model)
    lower_linears(model, for_onnxruntime=variant == TUNED)
    return model


def _move_weights(model: ir.Model, path: Path) -> None:
    """Stream the large tensors that are still in memory to `path`, one at a time, and point the graph at them."""
    for name, value in model.graph.initializers.items():
        tensor = weight(value)
        if tensor.nbytes < INLINE_BYTES or isinstance(tensor, ir.ExternalTensor):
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
