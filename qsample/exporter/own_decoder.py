"""Write a user's own torch decoder as ONNX with dynamic axes, and compare the two at other sizes."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime as ort
import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_leaves, tree_map_only

from qsample.backends.onnxruntime.cpu import session_options
from qsample.errors import ParameterError, QsampleError
from qsample.exporter.users_code import explained, exporting
from qsample.options import Options
from qsample.signature import BATCH, MAX_CHUNK, SEQUENCE

# The root-mean-square error of an output, as a share of its own. A wrong graph scores about 1.
_ERROR, _ERROR_IN_HALF = 1e-3, 0.1


class Example(NamedTuple):
    """The arguments of `torch.onnx.export` that describe a decoder's inputs and outputs."""

    args: tuple[Any, ...] | None
    dynamic_shapes: Any
    input_names: Sequence[str] | None
    output_names: Sequence[str] | None


def write_decoder(decoder: Any, path: Path, example: Example, max_context: int | None) -> None:
    """Write `decoder` to `path`, and leave it as it was. Its first input is the token ids."""
    if not isinstance(decoder, nn.Module):
        kind = type(decoder).__name__
        raise ParameterError(f"decoder must be a torch.nn.Module or an ONNX model's path, got {kind}", field="decoder")
    if max_context is None:
        raise ParameterError("a torch decoder needs max_context, the most tokens that it takes", field="max_context")
    decoder = getattr(decoder, "_orig_mod", decoder)  # inside torch.compile's wrapper
    example, name = _completed(example, decoder, max_context), type(decoder).__name__
    with _evaluating(decoder):
        with explained(f"{name} fails on its example inputs (args= gives others)"):
            decoder(*example.args or ())
        with exporting(f"torch cannot export {name} with dynamic axes"):
            program = _export(decoder, path, example)
        _compare(decoder, path, example.args, _other_sizes(program, name, max_context))


def _completed(example: Example, decoder: nn.Module, max_context: int) -> Example:
    """Fill in what was left out: ids as the only input, with dynamic axes, and the logits as the first output."""
    args, shapes, input_names, output_names = example
    if args is None:
        device = next(decoder.parameters(), torch.empty(0)).device
        args = (torch.tensor([[0, 1, 1, 0, 1], [1, 1, 0, 0, 0]], device=device)[:, : max_context - 1].contiguous(),)
    ids = args[0] if isinstance(args, tuple) and args else None
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.dtype not in (torch.int32, torch.int64):
        raise ParameterError("args must be a tuple that starts with integer token ids [batch, sequence]", field="args")
    if min(ids.shape) < 2:
        raise ParameterError("the ids in args need two rows of two tokens: torch freezes an axis of 1", field="args")
    if shapes is None and len(args) > 1:
        raise ParameterError("args has several inputs, so dynamic_shapes must give their axes", field="dynamic_shapes")
    if input_names and input_names[0] != "input_ids":
        raise ParameterError(f"input_names must start with input_ids, got {input_names[0]!r}", field="input_names")
    return Example(args, shapes or ({0: BATCH, 1: SEQUENCE},), input_names or ["input_ids"], output_names or ["logits"])


def _export(decoder: nn.Module, path: Path, example: Example) -> ExportedProgram:
    # Left to trace by itself, torch.onnx.export would freeze an axis without a word.
    shapes = tree_map_only(str, lambda _: Dim.DYNAMIC, example.dynamic_shapes)
    program = torch.export.export(decoder, example.args or (), dynamic_shapes=shapes, strict=False)
    written = torch.onnx.export(
        program,
        dynamic_shapes=example.dynamic_shapes,
        input_names=example.input_names,
        output_names=example.output_names,
        opset_version=Options.opset,
        verbose=False,
    )
    assert written is not None
    for weight in list(written.model.graph.initializers.values()):  # one may be named as an input of the sampler
        weight.name = f"decoder.{weight.name}"
    written.save(path, external_data=True)
    return program


def _other_sizes(program: ExportedProgram, name: str, max_context: int) -> Iterator[list[list[int]]]:
    """Shapes for all the input tensors: with every dynamic axis at 1, a little longer, and with a long sequence."""
    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    shapes: list[Any] = [tensor.shape for tensor in inputs if isinstance(tensor, Tensor)]
    if not all(isinstance(axis, torch.SymInt) for axis in shapes[0]):
        raise QsampleError(f"the ids of {name} need two dynamic axes, and were exported as {list(shapes[0])}")
    axes = {axis.node.expr: axis.node.hint for shape in shapes for axis in shape if isinstance(axis, torch.SymInt)}
    sequence, ranges = shapes[0][1].node.expr, program.range_constraints
    if sequence in ranges and ranges[sequence].upper < max_context:
        raise QsampleError(
            f"max_context is {max_context}, but the code of {name} holds only up to {ranges[sequence].upper} tokens"
        )
    longer = {axis: min(size + 1, ranges[axis].upper) for axis, size in axes.items() if axis.is_Symbol}
    cases = [dict.fromkeys(longer, 1), longer | {sequence: min(axes[sequence] + 3, max_context)}]
    if len(longer) == 2:  # no cache shares the context
        cases.append(cases[0] | {sequence: min(max_context, MAX_CHUNK)})
    for sizes in cases:
        yield [[x if isinstance(x, int) else int(x.node.expr.subs(sizes)) for x in shape] for shape in shapes]


def _compare(decoder: nn.Module, path: Path, args: Any, cases: Iterator[list[list[int]]]) -> None:
    name, session = type(decoder).__name__, None
    is_half = any(weight.element_size() < 4 for weight in decoder.parameters())
    for shapes in cases:
        remaining, where = iter(shapes), f"on inputs of the shapes {', '.join(map(str, shapes)):.100}"
        inputs = tree_map_only(Tensor, lambda tensor: _tiled(tensor, next(remaining)), args)  # noqa: B023
        with explained(f"ONNX Runtime cannot load the export of {name} on the CPU"):
            session = session or ort.InferenceSession(path, session_options(None), ["CPUExecutionProvider"])
            arrays = [tensor.cpu().numpy().copy() for tensor in _tensors(inputs)]  # the decoder may write to its own
            feeds = {port.name: array for port, array in zip(session.get_inputs(), arrays, strict=True)}
        try:
            with explained(f"{name} fails {where}"):
                expected = _tensors(decoder(*inputs))
        except QsampleError as error:
            if len(shapes) == 1:
                raise
            warnings.warn(f"the export is not checked at every size: {error}", stacklevel=4)  # made-up inputs may clash
            continue
        with explained(f"the export of {name} fails {where}"):
            found = list(zip(session.get_outputs(), session.run(None, feeds), expected, strict=True))
        for port, array, tensor in found:
            if not _agree(torch.tensor(array).double(), tensor.cpu().double(), _ERROR_IN_HALF if is_half else _ERROR):
                raise QsampleError(
                    f"the export of {name} disagrees with it in {port.name} {where}, so no bundle was written. "
                    "Tracing keeps one side of a Python `if` on a size, and no state that the module holds itself."
                )


def _agree(found: Tensor, expected: Tensor, limit: float) -> bool:
    if found.shape != expected.shape:
        return False
    difference = torch.where(found == expected, 0, found - expected)  # a decoder may forbid a token by -inf
    return bool(difference.norm() <= limit * expected[expected.abs() < 1e30].norm())


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _tiled(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut or repeat a tensor to a shape, so that ids and masks keep valid values."""
    for axis, size in enumerate(shape):
        tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % max(1, tensor.shape[axis]))
    return tensor


@contextmanager
def _evaluating(decoder: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in decoder.modules()}
    try:
        decoder.eval()
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
