"""AWQ, as AutoAWQ writes it for its GEMM kernels. Each row of the weights [in, out] is packed into 32-bit words."""

from functools import partial

import msgspec
import torch
from torch import Tensor

from qsample.exporter.checkpoints.layers import Layer, Scheme
from qsample.exporter.checkpoints.matrix import Matrix, in_blocks
from qsample.exporter.checkpoints.packing import as_scales, signed, unpack


class Settings(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    version: str | None = None
    format: str = "gemm"  # the later name of `version`
    backend: str = "autoawq"


def scheme(settings: Settings) -> Scheme:
    layout = settings.backend if settings.backend == "llm-awq" else settings.version or settings.format
    if layout.lower() != "gemm":
        raise ValueError(f"its version is {layout!r}, and not 'gemm'")
    if settings.bits != 4:
        raise ValueError(f"it has {settings.bits} bits")
    return Scheme("AWQ 4-bit", ("qweight",), partial(_read, group_size=settings.group_size))


def _read(layer: Layer, group_size: int) -> Matrix:
    values, zeros = (_fields(layer.take(name, torch.int32)).T for name in ("qweight", "qzeros"))
    scales = as_scales(layer.take("scales")).T
    if len(scales) != len(values):
        raise ValueError("its scales do not fit its qweight")
    return in_blocks(None, values, scales, [(1, group_size)], 4, zeros)


def _fields(words: Tensor) -> Tensor:
    """A word holds its four even-numbered outputs, and then its four odd ones."""
    return signed(unpack(words, 4), 4).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)
