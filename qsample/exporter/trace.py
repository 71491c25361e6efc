"""The model's half of the graph, through `torch.onnx.export`."""

import gc
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir
import torch
from torch import Tensor, nn

from qsample.bundle.speech import FRAMES
from qsample.errors import QsampleError, first_line
from qsample.exporter.editing import CAPACITY, FREQUENCIES
from qsample.exporter.marking.modules import MarkingActivations, marking_modules
from qsample.exporter.marking.rotary import RotaryMarker
from qsample.exporter.passes.structure.names import mark_modules
from qsample.exporter.passes.weights.quantized import ORIGIN
from qsample.exporter.quantize.model import Origin
from qsample.exporter.repeats import expand_repeats, layer_paths, marking_repeats
from qsample.nn import SamplingLM
from qsample.nn.speech import SpeechLM
from qsample.signature import BATCH, POSITIONS, SEQUENCE, Port, encoder_signature

# All different and above 1, or tracing would tie the axes together or freeze them.
_EXAMPLE_SIZES = {BATCH: 2, SEQUENCE: 7, POSITIONS: 3}
_ROOT = "m.model."  # the path of the transformers model within what is traced


def trace_decoder(lm: SamplingLM, opset: int) -> ir.Model:
    """Trace the model's half of a step, up to `logits`."""
    shared = {"input_ids", "start_position", "num_tokens", "num_drafts", "mask_index", "prompt_length"}
    inputs = [p for p in lm.signature.graph_inputs if p.name in shared or p not in lm.sampler.signature.graph_inputs]
    outputs = [port for port in lm.signature.graph_outputs if port not in lm.sampler.signature.graph_outputs]
    rotary = RotaryMarker(lm.decoder)
    try:
        with marking_repeats(lm.decoder), rotary.marking():
            model = trace(lm.decoder, lm.logits, inputs, [lm.sampler.signature.inputs[0], *outputs], opset)
    except torch.onnx.OnnxExporterError as error:
        name = type(lm.decoder.model).__name__
        raise QsampleError(f"torch cannot trace {name}: {first_line(error.__cause__ or error)}") from error
    model.metadata_props[CAPACITY] = str(lm.decoder.capacity)
    model.metadata_props[FREQUENCIES] = json.dumps(rotary.frequencies())
    expand_repeats(with_origins(model), layer_paths(lm.decoder))
    return model


def trace_encoder(lm: SpeechLM, opset: int) -> ir.Model:
    listener = lm.decoder.model
    signature = encoder_signature(lm.signature, (listener.speech.mel_bins, FRAMES))
    return with_origins(trace(lm.decoder, listener.encode, signature.inputs, signature.outputs, opset))


def with_origins(model: ir.Model) -> ir.Model:
    for name, value in model.graph.initializers.items():
        value.meta[ORIGIN] = Origin(name.removeprefix(_ROOT))
    mark_modules(model, _ROOT)
    return model


def trace(
    owner: nn.Module,
    function: Callable[[dict[str, Tensor]], dict[str, Tensor]],
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    opset: int,
) -> ir.Model:
    """Export `function`, whose parameters and buffers belong to `owner`."""

    class Flat(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.m = owner

        def forward(self, tensors: list[Tensor]) -> list[Tensor]:
            with MarkingActivations():
                results = function({port.name: tensor for port, tensor in zip(inputs, tensors, strict=True)})
            return [results[port.name] for port in outputs]

    # Never written or read, so even a long cache takes no memory.
    examples = [
        torch.empty(
            [_EXAMPLE_SIZES.get(str(axis)) or int(axis) for axis in port.shape], dtype=getattr(torch, port.dtype)
        )
        for port in inputs
    ]
    dims = {name: torch.export.Dim(name) for name in _EXAMPLE_SIZES}
    shapes = [{i: dims[axis] for i, axis in enumerate(port.shape) if isinstance(axis, str)} for port in inputs]
    uncached = torch._dynamo.config.patch(fake_tensor_cache_enabled=False)  # with symbolic sizes, a hit costs more
    with quiet(), marking_modules(owner), _without_collection(), uncached, torch.no_grad():
        program = torch.onnx.export(
            Flat().eval(),
            (examples,),
            dynamic_shapes=(shapes,),
            input_names=[port.name for port in inputs],
            output_names=[port.name for port in outputs],
            opset_version=opset,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    # torch falls back to a static graph when the model's code depends on a size.
    for port, value in zip(inputs, program.model.graph.inputs, strict=True):
        for axis, size in zip(port.shape, value.shape or (), strict=True):
            if isinstance(axis, str) and isinstance(size, int):
                raise QsampleError(f"the model cannot be traced with a dynamic {axis}")
    return program.model


@contextmanager
def quiet() -> Iterator[None]:
    """Hide the exporter's warnings. They concern torch's internals, and no user can act on them."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the garbage collector, which would spend a fifth of a trace scanning objects that stay alive."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
