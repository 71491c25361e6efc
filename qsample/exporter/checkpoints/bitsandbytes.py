"""bitsandbytes' NF4, FP4 and LLM.int8, as transformers saves them.

The makers' package is not used: importing it can fetch a compiled kernel from the Hub.
"""

import msgspec
import torch
from torch import Tensor

from qsample.exporter.checkpoints.layers import Layer, Scheme
from qsample.exporter.checkpoints.matrix import Matrix, in_blocks
from qsample.exporter.checkpoints.packing import unpack

_STATES = {f"weight.quant_state.bitsandbytes__{kind}": kind.upper() for kind in ("nf4", "fp4")}


class Settings(msgspec.Struct):
    load_in_8bit: bool = False
    bnb_4bit_quant_type: str = "fp4"


class _State(msgspec.Struct):
    shape: tuple[int, int]
    blocksize: int
    nested_blocksize: int = 0
    nested_offset: float = 0.0


def scheme(settings: Settings) -> Scheme:
    if settings.load_in_8bit:
        return Scheme("bitsandbytes LLM.int8", ("SCB",), _read_int8)
    if settings.bnb_4bit_quant_type not in ("nf4", "fp4"):
        raise ValueError(f"its bnb_4bit_quant_type is {settings.bnb_4bit_quant_type!r}")
    return Scheme(f"bitsandbytes {settings.bnb_4bit_quant_type.upper()}", tuple(_STATES), _read_4_bits)


def _read_int8(layer: Layer) -> Matrix:
    if "weight_format" in layer and layer.take("weight_format").any():
        raise ValueError("its weight is tiled for one kind of GPU")
    return in_blocks(None, layer.take("weight", torch.int8), layer.take("SCB").float() / 127, bits=8)


def _read_4_bits(layer: Layer) -> Matrix:
    """Blocks run through the whole matrix, and take no notice of its rows."""
    name = next(name for name in _STATES if name in layer)
    state = msgspec.json.decode(layer.take(name, torch.uint8).numpy().tobytes(), type=_State)
    if state.nested_blocksize:  # double quantization: the scales are codes too
        scales = layer.take("weight.nested_quant_map")[layer.take("weight.absmax", torch.uint8).int()]
        scales = _scaled(scales, layer.take("weight.nested_absmax"), state.nested_blocksize) + state.nested_offset
    else:
        scales = layer.take("weight.absmax", torch.float32)
    codes = unpack(layer.take("weight").flatten(), 4).view(-1, 2).flip(1).flatten()  # the high half comes first
    values = layer.take("weight.quant_map", torch.float32)[codes[: state.shape[0] * state.shape[1]].int()]
    return Matrix.of_floats(_STATES[name], _scaled(values, scales, state.blocksize).view(state.shape))


def _scaled(values: Tensor, scales: Tensor, block: int) -> Tensor:
    if block < 1 or len(scales) != -(-len(values) // block):
        raise ValueError(f"it has {len(scales)} scales for {len(values)} values in blocks of {block}")
    return values * scales.repeat_interleave(min(block, len(values)))[: len(values)]
