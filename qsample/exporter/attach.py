"""Append the sampler to a decoder that was exported elsewhere."""

from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from qsample.bundle import ATTACHED, MODEL, write_manifest
from qsample.bundle.manifest import DENSE, STEP, Graph, graph_file
from qsample.errors import ParameterError, QsampleError, first_line
from qsample.exporter import weights
from qsample.exporter.destination import new_bundle
from qsample.exporter.editing import Builder
from qsample.exporter.foreign import Foreign
from qsample.exporter.graphs import dense_graph, sampler_graph, write_processors
from qsample.exporter.modules import make_sampler, sampler_manifest
from qsample.exporter.passes.structure.join import join
from qsample.exporter.processors import with_traced_processors
from qsample.exporter.recorder import declare
from qsample.exporter.targets.portable import TARGET
from qsample.exporter.text_tables.writing import write_text_tables
from qsample.limits import MAX_POSITION
from qsample.options import PORTABLE, Options
from qsample.processing import WITHOUT_A_CONTEXT

LEAST_OPSET = 18
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def attach(foreign: Foreign, output: Path, logits_name: str | None, vocab_size: int | None, options: Options) -> None:
    """Write a bundle of an ONNX decoder with the sampler appended."""
    model = _load(path := foreign.graph)
    graph, opset = model.graph, model.opset_imports[""]
    logits = _find_logits(model, logits_name)
    vocab = _vocab_size(logits, vocab_size, foreign.vocab_size)
    known = vocab if foreign.tokenizer is None else max(foreign.tokenizer.get_vocab().values()) + 1
    options = replace(options, target=(PORTABLE,), dtype="float32", opset=opset)
    generation = foreign.generation(vocab)
    options = with_traced_processors(options, vocab, generation.defaults)
    remembered = WITHOUT_A_CONTEXT if foreign.context == MAX_POSITION else foreign.context  # which may be unknown
    sampler = TARGET.sampler(options).like(make_sampler(vocab, min(vocab, known), options, remembered))
    manifest = replace(sampler_manifest(sampler, options), own_inputs=foreign.own_inputs(graph))
    manifest = replace(manifest, max_context=foreign.context, max_chunk=min(manifest.max_chunk, foreign.context))
    if any(port.name == "use_cache_branch" for port in manifest.own_inputs):  # whose cached branch takes one token
        manifest = replace(manifest, max_chunk=1)
    tail = sampler_graph(TARGET, options, sampler, {})
    own = {value.name: value for value in tail.graph.inputs}

    theirs = [*graph.inputs, *graph.initializers.values(), *(v for node in graph.all_nodes() for v in node.outputs)]
    ours = {value.name for value in (*tail.graph.inputs, *tail.graph.outputs)} - {"logits", "input_ids"}
    if clashes := sorted(str(value.name) for value in theirs if value.name in ours):
        raise QsampleError(
            f"{path} has tensors named as the sampler's ({', '.join(clashes)}). Rename them, unless it has one already."
        )
    ids = next((value for value in graph.inputs if value.name == "input_ids"), None)
    if ids is not None and ids.dtype != ir.DataType.INT32:  # the model's own input feeds the sampler too
        own["input_ids"].replace_all_uses_with(Builder(graph)("Cast", ids, to=int(ir.DataType.INT32)))

    graph.outputs.remove(logits)
    picked, handover = _last_position(tail, own["num_tokens"], logits), sampler.signature.inputs[:1]
    join(model, picked, tail)
    if sampler.needs_dense_graph:
        logits.name = picked.name
        graph.outputs.append(declare(picked, handover[0]))
    graph.sort()
    ports = tuple(
        replace(port, dtype=ids.dtype.numpy().name) if port.name == "input_ids" and ids and ids.dtype else port
        for port in manifest.signature.inputs
        if port.name != "logits"
    )
    with new_bundle(output) as folder:
        try:
            as_they_are = [value for each in model.graphs() for value in each.initializers.values()]
            weights.WeightFiles(folder, as_they_are).move(model, weights.SHARED)
        except (FileNotFoundError, ValueError) as error:
            raise QsampleError(f"cannot read the weights of {path}: {first_line(error)}") from error
        graphs = {PORTABLE: weights.save(model, folder / MODEL)}
        signature = replace(manifest.signature, inputs=ports)
        details = {PORTABLE: Graph(PORTABLE, STEP, {}, signature)}  # what it requires is the other exporter's to say
        if sampler.needs_dense_graph:
            _, dense, of_dense = dense_graph(TARGET, options, sampler)
            graphs[DENSE] = weights.save(dense, folder / graph_file(DENSE))
            details[DENSE] = Graph(PORTABLE, DENSE, {}, of_dense)
            details[PORTABLE] = replace(details[PORTABLE], signature=replace(signature, handover=handover))
        graphs |= write_processors(folder, sampler)
        manifest = replace(manifest, kind=ATTACHED, signature=signature, graphs=graphs, graph_details=details)
        manifest = replace(manifest, source=foreign.write_assets(folder), generation=generation)
        write_text_tables(folder, manifest)
        write_manifest(folder, manifest)


def _load(path: Path) -> ir.Model:
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        opset = next((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), None)
        if opset is None:
            raise ValueError("it imports no ONNX opset")
    except OSError as error:
        raise QsampleError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:
        raise QsampleError(f"{path} is not an ONNX model: {first_line(error)}") from error
    if opset < LEAST_OPSET:
        try:
            proto = onnx.version_converter.convert_version(proto, LEAST_OPSET)
        except Exception as error:
            raise QsampleError(
                f"{path} has opset {opset}, and cannot be converted to the {LEAST_OPSET} that the sampler needs "
                f"({first_line(error)}). Export it again with a newer opset."
            ) from error
    model = ir.from_proto(proto)
    ClearMetadataAndDocStringPass()(model)  # torch notes each node's stack trace there, with the paths of its machine
    for graph in model.graphs():
        ir.external_data.set_base_dir(graph, path.parent.absolute())
    return model


def _find_logits(model: ir.Model, name: str | None) -> ir.Value:
    outputs = {value.name: value for value in model.graph.outputs}
    candidates = [str(v.name) for v in outputs.values() if v.dtype in _FLOATS and v.shape and len(v.shape) in (2, 3)]
    choices = f"Outputs that could be: {', '.join(candidates) or 'none'}."
    if name is None:
        if "logits" not in candidates and len(candidates) != 1:
            raise QsampleError(f"cannot tell which output is the logits: name it with --logits. {choices}")
        name = "logits" if "logits" in candidates else candidates[0]
    if name not in candidates:
        raise ParameterError(f"--logits {name} is not a floating-point output of two or three axes. {choices}")
    return outputs[name]


def _vocab_size(logits: ir.Value, given: int | None, configured: int | None) -> int:
    stated = (logits.shape or [None])[-1]
    if not isinstance(stated, int):
        if (width := given or configured) is None:
            raise QsampleError(f"the model does not state how wide {logits.name} is: give --vocab-size")
        return width
    if given not in (None, stated):
        raise ParameterError(f"--vocab-size is {given}, but {logits.name} is {stated} wide")
    return stated


def _last_position(tail: ir.Model, num_tokens: ir.Value, logits: ir.Value) -> ir.Value:
    """The last position's logits as float32 [B, 1, V], whether the model gives every position or that alone."""
    add = Builder(tail.graph, tail.graph[0])
    if len(logits.shape or ()) == 2:
        picked = add("Unsqueeze", logits, [1])
    else:
        last = add("Min", add("Cast", num_tokens, to=int(ir.DataType.INT64)), add("Shape", logits, start=1, end=2))
        index = add("Unsqueeze", add("Max", add("Sub", last, 1), 0), [2])
        picked = add("GatherND", logits, index, batch_dims=1)
    return add("Cast", picked, to=int(ir.DataType.FLOAT))
