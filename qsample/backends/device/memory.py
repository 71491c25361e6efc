"""What a back end needs of a GPU's memory, and the host arrays that it moves there and back."""

from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from qsample.backends import Arrays

ALIGNMENT = 256  # TensorRT requires it of every tensor's address

Block = tuple[np.ndarray, int]  # pinned host bytes, and the address of as many bytes on the device


class Memory(Protocol):
    """A GPU's memory, to be used inside `current()`. Work runs in order, and `synchronize` waits for it."""

    has_offsets: bool  # whether a tensor may start inside an allocation, on an ALIGNMENT boundary

    def current(self) -> AbstractContextManager[object]: ...
    def free_memory(self) -> int: ...
    def allocate(self, size: int) -> int: ...
    def allocate_pinned(self, size: int) -> np.ndarray: ...
    def zero(self, address: int, size: int) -> None: ...
    def copy(self, target: int, source: int, size: int) -> None: ...
    def upload(self, target: int, source: np.ndarray) -> None: ...
    def download(self, target: np.ndarray, source: int) -> None: ...
    def synchronize(self) -> None: ...


class Tensor(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: str


class Mirrored(NamedTuple):
    """Arrays that have a place both on the host and on the device."""

    views: Arrays  # the host's side, in pinned memory
    tensors: dict[str, Tensor]  # the device's side
    blocks: list[Block]  # the memory behind both; each block takes one transfer


class Mirror:
    """Places for one kind of array, such as a step's inputs. Runs never overlap, so they all use the same memory."""

    def __init__(self, device: Memory) -> None:
        self._device = device
        self._blocks: dict[str, Block] = {}

    def place(self, arrays: Arrays) -> Mirrored:
        """Find places for arrays that are shaped like these, in one block if the device allows it."""
        apart = {name: {name: array} for name, array in arrays.items()}
        groups = {"": arrays} if self._device.has_offsets and arrays else apart
        views, tensors, blocks = {}, {}, []
        for label, group in groups.items():
            (host, address), offset = self._block(label, sum(map(_padded_size, group.values()))), 0
            blocks.append((host, address))
            for name, array in group.items():
                views[name] = host[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)
                tensors[name] = Tensor(address + offset, array.shape, array.dtype.name)
                offset += _padded_size(array)
        return Mirrored(views, tensors, blocks)

    def _block(self, label: str, size: int) -> Block:
        """A block of at least `size` bytes. If it has to grow, earlier runs keep the smaller one that they have."""
        if label not in self._blocks or self._blocks[label][0].size < size:
            self._blocks[label] = self._device.allocate_pinned(2 * size), self._device.allocate(2 * size)
        host, address = self._blocks[label]
        return host[:size], address


def _padded_size(array: np.ndarray) -> int:
    return array.nbytes + -array.nbytes % ALIGNMENT
