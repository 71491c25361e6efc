"""Prune and quantize every projection, and quantize the embedding tables, in the order of one forward pass.

Each weight is replaced in the model by its rounded value, so later layers are calibrated on what they will really be
given, and the model afterwards computes what the bundle should.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from qsample.errors import QsampleError
from qsample.exporter.quantize import coarse_head, pruning, rounding
from qsample.exporter.quantize.rounding import Inputs, Quantized
from qsample.nn.experts import other_mixtures, use_experts
from qsample.options import Options

# Block sizes, of which the first that divides a row is used.
# ONNX Runtime rounds activations by the same blocks, which is most of int8's error.
BLOCKS = {"int8": (32,), "int4": (64, 32), "fp8": (64, 32)}
_ROUTER = re.compile(r"\.(gate|router)\.")  # a rounding error there picks another expert


class Origin(NamedTuple):
    """Identifies one matrix of a model."""

    parameter: str
    expert: int | None = None  # the matrix's index, in a parameter that is a stack of them


Table = dict[Origin, Quantized]  # a tied matrix is there under each of its names
# Given matrices, the bits that rounding would give them, and whether they are a table or a head: what to store for
# them in its place, if a quantized checkpoint settles that.
Keep = Callable[[Sequence[Tensor], int, bool], Sequence[Quantized] | None]


class _Quantizing(TorchFunctionMode):
    def __init__(self, model: Any, options: Options, calibrated: bool, keep: Keep | None) -> None:
        super().__init__()
        self.mode, self.calibrated = options.quantize, calibrated
        self.is_sparse = options.sparsity is not None
        self.config = model.config.get_text_config()
        self.parameters = list(model.named_parameters(remove_duplicate=False))
        self.done: Table = {}
        self._visited: set[Origin] = set()
        self._keep = keep
        self._kept: dict[str, Sequence[Quantized] | None] = {}  # by parameter, with one for each expert of a stack
        self._last: Tensor | None = None  # query, key and value share their input
        self._of_last: dict[bool, Inputs] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear:
            self._visit(args[1], args[0])
        elif function is torch.addmm:  # GPT-2's Conv1D, whose weight is [in, out]
            self._visit(args[2].T, args[1])
        elif function in (Tensor.matmul, Tensor.__matmul__) and args[1].ndim == 2:  # Falcon's projections
            self._visit(args[1].T, args[0])
        elif function is functional.embedding and len(args[1]) >= self.config.vocab_size:
            self._visit(args[1], None)
        return function(*args, **(kwargs or {}))

    def origins(self, weight: Tensor) -> list[Origin]:
        """The names of `weight` in the model: none unless it is a parameter or one matrix of a stack."""
        base = weight if weight._base is None else weight._base
        owners = [(name, each) for name, each in self.parameters if each is weight or each is base]
        if not owners:
            return []
        parameter = owners[0][1]
        if weight.numel() != parameter.shape[-2:].numel():
            return []
        expert = None
        if parameter.ndim == 3:
            expert = (weight.storage_offset() - parameter.storage_offset()) // parameter.stride(0)
        return [Origin(name, expert) for name, _ in owners]

    def _visit(self, weight: Tensor, activations: Tensor | None) -> None:
        origins = self.origins(weight)
        if not origins or origins[0] in self._visited or _ROUTER.search(origins[0].parameter):
            return
        self._visited.update(origins)
        found = re.search(r"\.(\d+)\.", origins[0].parameter)
        layer = None if found is None or activations is None else int(found[1])
        fitted = activations if self.calibrated and layer is not None else None
        if self.is_sparse and layer is not None and weight.shape[1] % pruning.GROUP == 0:
            if fitted is None:
                pruning.by_magnitude(weight)
            else:
                pruning.by_error(weight, self._inputs(fitted, by_energy=False))
        blocks = [size for size in BLOCKS.get(str(self.mode), ()) if weight.shape[1] % size == 0]
        if kept := self._from_checkpoint(weight, origins[0], layer):
            kept.write_to(weight)
            self.done |= dict.fromkeys(origins, kept)
        elif blocks:
            self.done |= dict.fromkeys(origins, self._round(weight, blocks[0], layer, fitted))

    def _from_checkpoint(self, weight: Tensor, origin: Origin, layer: int | None) -> Quantized | None:
        if self._keep is None:
            return None
        if origin.parameter not in self._kept:
            matrices = [weight]
            if origin.expert is not None:
                stack = next(each for name, each in self.parameters if name == origin.parameter)
                matrices = list(stack if stack[0].stride() == weight.stride() else stack.mT)
            self._kept[origin.parameter] = self._keep(matrices, self._bits(layer), layer is None)
        kept = self._kept[origin.parameter]
        return kept[origin.expert or 0] if kept else None

    def _bits(self, layer: int | None) -> int:
        is_sensitive = layer in (None, 0, self.config.num_hidden_layers - 1)  # the tables, and the outermost layers
        return 4 if self.mode == "int4" and not is_sensitive else 8

    def _inputs(self, activations: Tensor, by_energy: bool) -> Inputs:
        if self._last is not activations:
            self._last, self._of_last = activations, {}
        if by_energy not in self._of_last:
            self._of_last[by_energy] = Inputs.of(activations, by_energy)
        return self._of_last[by_energy]

    def _round(self, weight: Tensor, block: int, layer: int | None, fitted: Tensor | None) -> Quantized:
        bits = self._bits(layer)
        if self.mode == "fp8" and layer is not None:
            result = rounding.to_fp8(weight)
        elif fitted is not None:
            inputs = self._inputs(fitted, by_energy=True)
            result = rounding.with_compensation(weight, bits, block, inputs, keeps_zeros=self.is_sparse)
        else:
            result = rounding.to_nearest(weight, bits, block)
        result.write_to(weight)
        return result


@torch.no_grad()
def quantize(model: Any, options: Options, calibration: Tensor | None, keep: Keep | None = None) -> Table:
    use_experts(model)
    head, hidden = model.get_output_embeddings(), []
    width = head.weight.shape[1]
    if options.coarse_head and width % 32:
        raise QsampleError(f"coarse_head needs a hidden size that 32 divides, and this model's is {width}")

    def one_position(_head: Any, args: tuple[Tensor]) -> Tensor:
        hidden.append(args[0])
        return args[0][:1, :1]

    ids = torch.zeros(1, 1, dtype=torch.long) if calibration is None else calibration
    run = _Quantizing(model, options, calibration is not None, keep)
    with head.register_forward_pre_hook(one_position), other_mixtures(model), run:
        model(input_ids=ids, use_cache=False)
    if options.coarse_head:
        block = next(size for size in (128, 64, 32) if width % size == 0)
        coarse = coarse_head.round_coarsely(head.weight, block, None if calibration is None else hidden[0])
        origins = run.origins(head.weight)
        run.done |= dict.fromkeys(origins, run.done[origins[0]]._replace(coarse=coarse))
    return run.done
