"""The adapters' updates on the GPU, as kernels/cuda/adapters.cuh reads them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qsample.backends.adapters import Adapter, Lora, by_operation
from qsample.backends.native_cuda.launches import Buffer
from qsample.backends.native_cuda.weights import Upload

_STORAGES = ("float32", "float16", "bfloat16")
_UNIT = 16  # bytes
_HEADER = 2  # units of a `Lora`


class Updates(NamedTuple):
    """What all the adapters do to one matrix."""

    loras: Buffer
    rank: int  # the largest


def upload_updates(adapters: Sequence[Adapter], upload: Upload) -> dict[int, Updates]:
    """By the index of each operation that an adapter changes."""
    return {
        at: Updates(
            upload([_packed(own, len(adapters))], np.dtype(np.uint8)), max(len(each.a) for each in own.values())
        )
        for at, own in by_operation(adapters).items()
    }


def _packed(loras: Mapping[int, Lora], count: int) -> np.ndarray:
    headers = np.zeros((count, _HEADER * _UNIT // 4), np.int32)
    pieces, used = [headers.view(np.uint8).ravel()], _HEADER * count
    for index, lora in loras.items():
        headers[index, :2] = len(lora.a), _STORAGES.index(lora.a.dtype.name)
        for field, tensor in enumerate(lora, 2):
            pieces.append(np.pad(tensor.ravel().view(np.uint8), (0, -tensor.nbytes % _UNIT)))
            headers[index, field], used = used - _HEADER * index, used + len(pieces[-1]) // _UNIT
    return np.concatenate(pieces)
