"""GPTQ, as AutoGPTQ and GPTQModel write it. Each column of the weights [in, out] is packed into 32-bit words."""

from functools import partial
from typing import Any

import msgspec
import torch

from qsample.exporter.checkpoints.layers import Layer, Scheme
from qsample.exporter.checkpoints.matrix import Matrix, grouping, groups_of
from qsample.exporter.checkpoints.packing import as_scales, signed, unpack

BITS = (2, 3, 4, 8)


class Settings(msgspec.Struct):
    bits: int
    group_size: int = -1
    checkpoint_format: str | None = None
    format: str = "gptq"  # the later name of `checkpoint_format`
    is_marlin_format: bool = False
    rotation: Any = None
    adapter: Any = None


def scheme(settings: Settings) -> Scheme:
    layout = "marlin" if settings.is_marlin_format else settings.checkpoint_format or settings.format
    if layout not in ("gptq", "gptq_v2"):
        raise ValueError(f"its format is {layout!r}")
    if settings.bits not in BITS:
        raise ValueError(f"it has {settings.bits} bits")
    if settings.rotation or settings.adapter:
        raise ValueError(f"it has {'a rotation' if settings.rotation else 'an adapter of its own'}")
    read = partial(_read, group_size=settings.group_size, is_first_version=layout == "gptq")
    return Scheme(f"GPTQ {settings.bits}-bit", ("qweight",), read)


def _read(layer: Layer, group_size: int, is_first_version: bool) -> Matrix:
    scales, words = as_scales(layer.take("scales")), layer.take("qzeros", torch.int32)
    count, rows = scales.shape
    if (bits := words.shape[1] * 32 // rows) not in BITS:  # a layer may have its own, by the setting `dynamic`
        raise ValueError(f"it has {bits} bits")
    # The first version stores each zero point less one. Where fields fill a word, a borrow passed from one to the next.
    if is_first_version and bits != 3:
        words = words + sum(1 << shift for shift in range(0, 32, bits))
    zeros = unpack(words, bits)
    if is_first_version and bits == 3:
        zeros = (zeros + 1) % 8
    values = unpack(layer.take("qweight", torch.int32).T, bits)
    groups = layer.take("g_idx").long() if "g_idx" in layer else groups_of(values.shape[1], count, [group_size])
    if groups.min() < 0 or groups.max() >= count or zeros.shape != scales.shape:
        raise ValueError("its g_idx or its qzeros do not fit its scales")
    return Matrix(grouping(groups), signed(values, bits), scales.T, groups, bits, signed(zeros, bits).T)
