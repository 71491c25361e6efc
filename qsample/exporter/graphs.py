"""From traced modules to the graph files of a bundle: `model.onnx`, and a variant tuned for ONNX Runtime."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from qsample.bundle import MODEL, PORTABLE, Options
from qsample.exporter.passes.coarse_head import coarsen_head
from qsample.exporter.passes.early_gather import gather_early
from qsample.exporter.passes.grouped_attention import fuse_attention
from qsample.exporter.passes.in_place_state import update_state_in_place
from qsample.exporter.passes.integer_products import lower_to_integers
from qsample.exporter.passes.join import declare_signature, join
from qsample.exporter.passes.linears import lower_linears, mark_linears, pack_linears
from qsample.exporter.passes.norms import fuse_norms
from qsample.exporter.passes.older_opset import spell_out_cache_writes
from qsample.exporter.passes.plain_attention import spell_out_attention
from qsample.exporter.passes.quantized import Table, find_quantized, lower_for_onnxruntime, lower_standard
from qsample.exporter.passes.sink import sink_into_subgraphs
from qsample.exporter.passes.static_shapes import fix_axes
from qsample.exporter.passes.tidy import tidy
from qsample.exporter.passes.widen import widen
from qsample.exporter.quantize.rounding import Quantized
from qsample.exporter.recorder import record
from qsample.exporter.weights import move_weights, save
from qsample.nn import Sampler
from qsample.signature import BATCH, BIASES, MASKS, SEQUENCE, STOPS, Signature

Files = dict[str, tuple[str, ...]]
TUNED, DECODE = "onnxruntime", "decode"
STATIC_LIST = 32  # entries of logit_bias, and of stop_token_ids, where every shape is static
FILES = {PORTABLE: MODEL, TUNED: "model.onnxruntime.onnx", DECODE: "model.decode.onnx"}
# Rows that take the dense path at once. An accelerator wants many; a CPU wants one, so that no other row pays.
LANES = {PORTABLE: 64, TUNED: 1}


class Traced(NamedTuple):
    """The model's half of the graph, after the rewrites that every variant shares."""

    model: ir.Model
    quantized: Table


def prepare(model: ir.Model, quantized: Mapping[int, Quantized], coarse_head: Quantized | None = None) -> Traced:
    mark_linears(model)
    tidy(model)
    table = find_quantized(model, quantized)
    gather_early(model)
    pack_linears(model, table)
    if coarse_head is not None:
        coarsen_head(model, table, coarse_head)
    return Traced(model, table)


def write_graphs(
    folder: Path, decoder: Traced | None, sampler: Sampler, signature: Signature, options: Options
) -> Files:
    """Write each variant, of the sampler alone if there is no `decoder`. Returns the files that each one reads."""
    if decoder is not None:
        move_weights(decoder.model, folder / "model.weights", skip=decoder.quantized)
    graphs, lowered = {}, {}
    for variant, sizes in variants(options).items():
        is_tuned = variant == TUNED
        model = record(sampler, sizes, opset=options.opset, lanes=LANES[TUNED if is_tuned else PORTABLE])
        if is_tuned:
            update_state_in_place(model)
            sink_into_subgraphs(model)
        if decoder is not None:
            if is_tuned not in lowered:
                lowered[is_tuned] = (_tuned if is_tuned else _portable)(decoder.model.clone(), decoder.quantized)
                if options.opset < 24:
                    spell_out_cache_writes(lowered[is_tuned])
                move_weights(lowered[is_tuned], (folder / FILES[variant]).with_suffix(".data"))
            tail, model = model, lowered[is_tuned].clone()
            if sizes:
                fix_axes(model, sizes)
            join(model, model.graph.outputs[0], tail)
        declare_signature(model, (signature.in_float32() if is_tuned else signature).fixed(sizes))
        model.producer_name, model.producer_version = "qsample", None
        graphs[variant] = save(model, folder / FILES[variant])
    return graphs


def variants(options: Options) -> dict[str, dict[str, int]]:
    """The graphs to write, and the axes that are static in each."""
    given = {BATCH: options.batch_size, SEQUENCE: options.prefill_length}
    sizes = {axis: size for axis, size in given.items() if size is not None}
    if not sizes:
        return {PORTABLE: {}, TUNED: {}}
    if len(sizes) == len(given):
        sizes |= {BIASES: STATIC_LIST, STOPS: STATIC_LIST, MASKS: sizes[BATCH]}
    return {PORTABLE: sizes} | ({DECODE: sizes | {SEQUENCE: 1}} if sizes.get(SEQUENCE, 1) > 1 else {})


def bundle_signature(signature: Signature, options: Options) -> Signature:
    if options.opset < 24:  # only TensorScatter may update a cache in place everywhere
        signature = replace(signature, state=tuple(replace(port, alias="cpu") for port in signature.state))
    return signature.fixed(variants(options)[PORTABLE])


def _portable(model: ir.Model, quantized: Table) -> ir.Model:
    spell_out_attention(model)
    lower_standard(model, quantized)
    lower_linears(model, for_onnxruntime=False)
    return model


def _tuned(model: ir.Model, quantized: Table) -> ir.Model:
    lower_for_onnxruntime(model, lower_to_integers(model, quantized))
    widen(model)
    fuse_norms(model)
    fuse_attention(model)
    spell_out_attention(model)  # any that the fused kernel refuses
    lower_linears(model, for_onnxruntime=True)
    return model
