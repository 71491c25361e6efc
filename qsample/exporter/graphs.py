"""From a traced model and a sampler to a bundle's graphs. Only a `Target` knows how one differs from another."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import onnx_ir as ir

from qsample.bundle import RANK, Manifest
from qsample.bundle.manifest import (
    DECODE,
    DENSE,
    ENCODER,
    PROCESSORS,
    SCORE,
    STEP,
    VISION,
    Graph,
    graph_file,
    graph_name,
)
from qsample.errors import ParameterError, QsampleError
from qsample.exporter.editing import size
from qsample.exporter.passes import Pass, apply
from qsample.exporter.passes.attention.smaller_caches import with_caches_of
from qsample.exporter.passes.layers.collectives import spell_collectives
from qsample.exporter.passes.layers.experts import split_stacks
from qsample.exporter.passes.layers.gates import join_gates
from qsample.exporter.passes.layers.rotary import join_partial_rotary
from qsample.exporter.passes.structure.early_gather import gather_early
from qsample.exporter.passes.structure.join import declare_signature, join
from qsample.exporter.passes.structure.names import name_nodes
from qsample.exporter.passes.structure.static_shapes import fix_axes
from qsample.exporter.passes.structure.tidy import tidy
from qsample.exporter.passes.structure.transposes import keep_tokens_first
from qsample.exporter.passes.structure.unpicked import after_picks, drop_unread_inputs, name_unpicked
from qsample.exporter.passes.weights.coarse_head import coarsen_head
from qsample.exporter.passes.weights.linears import mark_linears, pack_linears
from qsample.exporter.passes.weights.quantized import ORIGIN, mark_quantized, quantized_weights
from qsample.exporter.processors.tracing import Traced, name_by_place, put_in_place
from qsample.exporter.quantize.model import Table
from qsample.exporter.recorder import record
from qsample.exporter.targets import targets_of
from qsample.exporter.targets.native.program.writing import Contexts, with_program
from qsample.exporter.targets.target import SPELL_OUT, Target
from qsample.exporter.weights import WeightFiles, save
from qsample.nn import Sampler
from qsample.nn.scorer import Scorer
from qsample.nn.split import DenseSampler
from qsample.options import Options
from qsample.signature import (
    BATCH,
    BIASES,
    IMAGE_EMBEDDINGS,
    MASKS,
    POSITIONS,
    SEQUENCE,
    STAGE_OUTPUT,
    STOPS,
    Port,
    Signature,
    encoder_signature,
    vision_signature,
)

STATIC_LIST = 32  # entries of logit_bias, and of stop_token_ids, where every shape is static
_WITH_SMALL_INTEGERS = ("openvino", "webgpu")


def prepare(decoder: ir.Model, quantized: Table) -> ir.Model:
    """Apply the passes that every target shares to a traced decoder."""
    apply([split_stacks, mark_linears, tidy, keep_tokens_first, join_partial_rotary, join_gates], decoder)
    apply([partial(mark_quantized, table=quantized), gather_early, name_unpicked, pack_linears, coarsen_head], decoder)
    return decoder


def prepare_encoder(encoder: ir.Model, quantized: Table) -> ir.Model:
    """The same for an encoder. It may leave some of `quantized` unused, as LLaVA does its tower's last layer."""
    apply([mark_linears, tidy], encoder)
    used = {value.meta.get(ORIGIN) for value in encoder.graph.initializers.values()}
    apply(
        [partial(mark_quantized, table={origin: quantized[origin] for origin in quantized if origin in used})], encoder
    )
    return encoder


def static_axes(options: Options) -> dict[str, dict[str, int]]:
    """The step graphs that each target gets, by purpose, and the sizes of the axes that are static in them."""
    given = {BATCH: options.batch_size, SEQUENCE: options.prefill_length}
    sizes = {axis: size for axis, size in given.items() if size is not None}
    if len(sizes) == len(given):
        sizes |= {BIASES: STATIC_LIST, STOPS: STATIC_LIST, MASKS: sizes[BATCH] * options.decode_length}
    if SEQUENCE not in sizes:
        return {STEP: sizes}
    sizes[POSITIONS] = options.decode_length
    if sizes[SEQUENCE] == options.decode_length:
        return {STEP: sizes}
    return {STEP: sizes, DECODE: sizes | {SEQUENCE: options.decode_length}}


def standard_signature(of_module: Signature, options: Options, purpose: str = STEP) -> Signature:
    """The signature of `model.onnx`, given that of the torch module."""
    if options.opset < 24:  # only TensorScatter may update a cache in place everywhere
        of_module = of_module.with_caches(alias="cpu")
    return of_module.fixed(static_axes(options)[purpose])


def write_graphs(
    folder: Path,
    manifest: Manifest,
    decoder: ir.Model | None,
    sampler: Sampler,
    of_module: Signature,
    encoder: ir.Model | None = None,
    contexts: Contexts | None = None,
) -> Manifest:
    """Write each target's graphs, of the sampler alone if there is no `decoder`. Returns `manifest` with them.

    A model that is given `contexts` also gets a program, if all of it can be fused.
    """
    options, files, details = manifest.options, {}, {}
    samples = all(port.name != STAGE_OUTPUT for port in of_module.outputs)  # an earlier stage has no sampler
    weights = WeightFiles(folder, () if decoder is None else decoder.graph.initializers.values())
    for target_name, target in targets_of(options).items():
        lowered, others, own_file = None, [], graph_file(target_name).removesuffix("onnx") + "data"
        if decoder is not None:
            weights.move(lowered := _lower(decoder, target, target.model_passes(options)), own_file)
        if decoder is not None and target.scores and manifest.kind in ("model", RANK) and samples:
            weights.move(end := _lower(after_picks(decoder), target, target.model_passes(options)), own_file)
            others.append(_scoring_graph(target, options, end, sampler))
        if encoder is not None:
            weights.move(own := _lower(encoder, target, target.encoder_passes(options)), own_file)
            name_nodes(own)
            others.append(_encoder_graph(own, manifest, target.signature(of_module)))
        if lowered is None or samples:
            steps = _graphs(target, options, lowered, sampler, of_module)
        else:
            steps = _stage_graphs(target, options, lowered, of_module)
        for purpose, model, signature in chain(steps, others):
            declare_signature(model, signature)
            model.producer_name, model.producer_version = "qsample", None
            name = graph_name(target_name, purpose)
            if contexts and target.has_program and purpose == STEP:
                manifest = with_program(
                    manifest, model, contexts, partial(weights.move_small, own_file=own_file), folder
                )
            files[name] = save(model, folder / graph_file(name))
            runtimes = requirements(target_name, target, options, sampler)
            if manifest.weights and not manifest.weights.is_symmetric:  # TensorRT takes no other weights
                runtimes = {runtime: version for runtime, version in runtimes.items() if "tensorrt" not in runtime}
            details[name] = Graph(target_name, purpose, runtimes, signature)
    return replace(manifest, graphs=files | write_processors(folder, sampler), graph_details=details)


def _encoder_graph(encoder: ir.Model, manifest: Manifest, step: Signature) -> tuple[str, ir.Model, Signature]:
    if vision := manifest.vision:
        return (
            VISION,
            encoder,
            vision_signature(vision.tile_edge, vision.tile_tokens, step.token_widths[IMAGE_EMBEDDINGS]),
        )
    given = encoder.graph.inputs[0]
    return ENCODER, encoder, encoder_signature(step, (size(given, 1), size(given, 2)))


def _graphs(
    target: Target, options: Options, lowered: ir.Model | None, sampler: Sampler, of_module: Signature
) -> Iterator[tuple[str, ir.Model, Signature]]:
    """Yield the purpose, the graph and the signature of a target's steps, and then of its dense graph."""
    form = target.sampler(options).like(sampler)
    for purpose, sizes in static_axes(options).items():
        model = sampler_graph(target, options, form, sizes)
        signature = standard_signature(of_module, options, purpose)
        if lowered is not None:
            model = _joined(lowered, sizes, model, keep_logits=form.needs_dense_graph)
            signature = with_caches_of(model, signature)
            if form.needs_dense_graph:
                logits = form.signature.fixed(sizes).inputs[0]
                signature = replace(signature, handover=(logits,))
        apply(target.step_passes(options), model)
        yield purpose, model, target.signature(signature)
    if form.needs_dense_graph:
        yield dense_graph(target, options, sampler)


def dense_graph(target: Target, options: Options, sampler: Sampler) -> tuple[str, ir.Model, Signature]:
    """The graph that samples the rows which a step with no control flow leaves pending."""
    dense = DenseSampler.like(sampler)
    sizes = {axis: size for axis, size in static_axes(options)[STEP].items() if axis != SEQUENCE}  # for both steps
    return DENSE, sampler_graph(target, options, dense, sizes), dense.signature.fixed(sizes)


def sampler_graph(target: Target, options: Options, sampler: Sampler, sizes: dict[str, int]) -> ir.Model:
    """A sampler's graph for a target. The user's processors go in last, since its passes expect only our own code."""
    is_dense = isinstance(sampler, DenseSampler)
    model = target.sampler_graph(sampler, sizes, options)
    apply(target.dense_passes(options) if is_dense else target.sampler_passes(options), model)
    if isinstance(sampler.processor, Traced):
        own = sampler.processor.model.clone()
        apply([*target.processor_passes(options), name_by_place], own)
        put_in_place(model, own)
    return model


def write_processors(folder: Path, sampler: Sampler) -> dict[str, tuple[str, ...]]:
    """Write the user's processors alone, if there are any. Returns the entry for the manifest's `graphs`."""
    if not isinstance(sampler.processor, Traced):
        return {}
    return {PROCESSORS: save(sampler.processor.model, folder / graph_file(PROCESSORS))}


def requirements(target_name: str, target: Target, options: Options, sampler: Sampler) -> dict[str, str]:
    """The runtimes that can run a target's graphs, less any that would compute a processor's integers wrongly."""
    runtimes = target.requires(options)
    if isinstance(sampler.processor, Traced) and (place := sampler.processor.findings.large_integers):
        runtimes = {name: version for name, version in runtimes.items() if name not in _WITH_SMALL_INTEGERS}
        if not runtimes:
            raise ParameterError(
                f"--target {target_name} computes integers exactly only up to 2**24, and a processor makes a larger "
                f"one ({place}). Take remainders sooner, or look numbers up in a table.",
                field="processors",
            )
    return runtimes


def _stage_graphs(
    target: Target, options: Options, lowered: ir.Model, of_module: Signature
) -> Iterator[tuple[str, ir.Model, Signature]]:
    """The graphs of a stage before the last, which has no sampler."""
    for purpose, sizes in static_axes(options).items():
        model = _sized(lowered, sizes)
        signature = with_caches_of(model, standard_signature(of_module, options, purpose))
        apply(target.step_passes(options), model)
        drop_unread_inputs(model)
        read = {value.name for value in model.graph.inputs}
        signature = replace(signature, inputs=tuple(port for port in signature.inputs if port.name in read))
        yield purpose, model, target.signature(signature)


def _scoring_graph(
    target: Target, options: Options, end: ir.Model, sampler: Sampler
) -> tuple[str, ir.Model, Signature]:
    scorer, sizes = Scorer(sampler.vocab_size, sampler.num_valid), static_axes(options)[STEP]
    drop_unread_inputs(end)
    given = [
        Port(str(value.name), value.dtype.numpy().name, (BATCH, SEQUENCE, size(value, 2)), "A tensor of the step.")
        for value in end.graph.inputs
        if value.dtype is not None
    ]
    tail = record(scorer, sizes, opset=options.opset, lanes=target.lanes)
    apply(target.dense_passes(options), tail)
    signature = replace(scorer.signature, inputs=(*given, *scorer.signature.inputs[1:]))
    return SCORE, _joined(end, sizes, tail, keep_logits=False), signature.fixed(sizes)


def _lower(traced: ir.Model, target: Target, passes: Sequence[Pass]) -> ir.Model:
    model = traced.clone()
    apply([*passes, *SPELL_OUT, spell_collectives], model)
    if left := quantized_weights(model):  # it would be stored at full width
        raise QsampleError(f"{type(target).__name__} has no way to read the quantized weight {next(iter(left)).name}")
    return model


def _sized(lowered: ir.Model, sizes: dict[str, int]) -> ir.Model:
    model = lowered.clone()
    if sizes:
        fix_axes(model, sizes)
    name_nodes(model)
    return model


def _joined(lowered: ir.Model, sizes: dict[str, int], tail: ir.Model, keep_logits: bool) -> ir.Model:
    model = _sized(lowered, sizes)
    logits = model.graph.outputs[0]
    join(model, logits, tail)
    if keep_logits:
        model.graph.outputs.append(logits)
    return model
