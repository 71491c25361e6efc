"""Quantize every projection and embedding table, in the order that one forward pass meets them.

Each weight is replaced in the model by its rounded value, so later layers are calibrated on what they will really be
given, and the model afterwards computes what the bundle should.
"""

import re
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from qsample.bundle import Options
from qsample.errors import QsampleError
from qsample.exporter.quantize import rounding
from qsample.exporter.quantize.rounding import Inputs, Quantized
from qsample.nn.experts import use_every_expert

# The first that divides a row. ONNX Runtime rounds activations by the same blocks, which is most of int8's error.
BLOCKS = {"int8": (32,), "int4": (64, 32), "fp8": (64, 32)}
_ROUTER = re.compile(r"\.(gate|router)\.")  # a rounding error there picks another expert


def is_sensitive(layer: int | None, layers: int) -> bool:
    """Whether a projection keeps 8 bits under int4."""
    return layer is None or layer in (0, layers - 1)


class _Quantizing(TorchFunctionMode):
    def __init__(self, model: Any, options: Options, calibrated: bool) -> None:
        super().__init__()
        self.mode, self.tune, self.calibrated = str(options.quantize), options.tune, calibrated
        self.config = model.config.get_text_config()
        self.spans = [(p.data_ptr(), p.data_ptr() + p.nbytes, name) for name, p in model.named_parameters()]
        self.done: dict[int, Quantized] = {}
        self._last: tuple[Tensor, Inputs] | None = None  # query, key and value share their input

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear:
            self._visit(args[1], args[0])
        elif function is torch.addmm:  # GPT-2's Conv1D, whose weight is [in, out]
            self._visit(args[2].T, args[1])
        elif function is functional.embedding and len(args[1]) >= self.config.vocab_size:
            self._visit(args[1], None)
        return function(*args, **(kwargs or {}))

    def _visit(self, weight: Tensor, activations: Tensor | None) -> None:
        address = weight.data_ptr()
        name = next((name for start, end, name in self.spans if start <= address < end), None)
        block = next((size for size in BLOCKS[self.mode] if weight.shape[1] % size == 0), None)
        if address in self.done or name is None or block is None or _ROUTER.search(name):
            return
        found = re.search(r"\.(\d+)\.", name)
        layer = None if found is None or activations is None else int(found[1])
        bits = 4 if self.mode == "int4" and not is_sensitive(layer, self.config.num_hidden_layers) else 8
        if self.mode == "fp8" and layer is not None:
            result = rounding.to_fp8(weight)
        elif self.calibrated and layer is not None and activations is not None:
            if self._last is None or self._last[0] is not activations:
                self._last = None  # free it first
                self._last = activations, Inputs.of(activations)
            result = rounding.with_compensation(weight, bits, block, self._last[1])
        else:
            result = rounding.to_nearest(weight, bits, block)
        if self.tune == "throughput" and bits == 8:
            fitted = activations if self.calibrated and layer is not None else None
            result = result._replace(by_row=rounding.rotated(weight, bits, weight.shape[1], fitted))
        result.write_to(weight)
        self.done[address] = result


@torch.no_grad()
def quantize(model: Any, options: Options, calibration: Tensor | None) -> tuple[dict[int, Quantized], Quantized | None]:
    """The quantized matrices, by the address of the weight that each stands for; and the coarse head if asked for."""
    use_every_expert(model)
    head, hidden = model.get_output_embeddings(), []
    if options.coarse_head and (width := head.weight.shape[1]) % 32:
        raise QsampleError(f"coarse_head needs a hidden size that 32 divides, and this model's is {width}")

    def one_position(_head: Any, args: tuple[Tensor]) -> Tensor:
        hidden.append(args[0])
        return args[0][:1, :1]

    ids = torch.zeros(1, 1, dtype=torch.long) if calibration is None else calibration
    with head.register_forward_pre_hook(one_position), _Quantizing(model, options, calibration is not None) as run:
        model(input_ids=ids, use_cache=False)
    if not options.coarse_head:
        return run.done, None
    block = next(size for size in (128, 64, 32) if width % size == 0)
    return run.done, rounding.rotated(head.weight, 4, block, None if calibration is None else hidden[0])
