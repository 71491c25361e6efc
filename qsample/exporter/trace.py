"""The model's half of the graph, through `torch.onnx.export`."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir
import torch
from torch import Tensor, nn

from qsample.errors import QsampleError, first_line
from qsample.exporter.repeats import expand_repeats, marking_repeats
from qsample.nn import SamplingLM
from qsample.signature import BATCH, POSITIONS, SEQUENCE, Port

# All different and above 1, or tracing would tie the axes together or freeze them.
_EXAMPLE_SIZES = {BATCH: 2, SEQUENCE: 7, POSITIONS: 3}


def trace_decoder(lm: SamplingLM, opset: int) -> ir.Model:
    """The graph up to `logits`."""
    needed = {"input_ids", "start_position", "num_tokens", "num_drafts", "mask_index", "previous_hidden"}
    inputs = [port for port in lm.signature.inputs if port.name in needed] + list(lm.cache_ports)
    outputs = [port for port in lm.signature.graph_outputs if port not in lm.sampler.signature.graph_outputs]
    try:
        with marking_repeats(lm.decoder):
            model = trace(lm.decoder, lm.logits, inputs, [lm.sampler.signature.inputs[0], *outputs], opset)
    except torch.onnx.OnnxExporterError as error:
        name = type(lm.decoder.model).__name__
        raise QsampleError(f"torch cannot trace {name}: {first_line(error.__cause__ or error)}") from error
    expand_repeats(model)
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
    with _quiet(), torch.no_grad():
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
def _quiet() -> Iterator[None]:
    """The exporter's warnings concern torch's internals; nobody exporting a model can act on them."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
