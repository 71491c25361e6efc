"""Write graphs, with their large tensors in files beside them. What two graphs both read is stored once."""

import os
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir
import xxhash

from qsample.exporter.editing import weight

SHARED = "model.weights"
INLINE_BYTES = 1 << 17  # smaller tensors stay in the graph's own file
PAGE = 1 << 12  # weights start on page boundaries, so that a runtime can map them
CACHE_LINE = 64

_Place = tuple[str, int]  # a file's name, and an offset in it


class WeightFiles:
    def __init__(self, folder: Path, shared: Iterable[ir.Value] = ()) -> None:
        """`shared` are the weights as the model has them. Those that some graph reads unchanged go to one file."""
        self._folder = folder
        self._shared = {id(tensor): tensor for tensor in map(weight, shared)}  # held, so that no id is reused
        self._places: dict[int | bytes, _Place] = {}  # by a shared tensor's id, or another's digest

    def move(self, model: ir.Model, own_file: str) -> None:
        """Stream the large tensors of `model` to disk, one at a time."""
        for value in _initializers(model):
            tensor = weight(value)
            if isinstance(tensor, ir.ExternalTensor) and Path(tensor.base_dir) == self._folder:
                continue
            if tensor.nbytes >= INLINE_BYTES:
                self._refer(value, self._place(tensor, own_file))
            elif isinstance(tensor, ir.ExternalTensor):
                value.const_value = ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=value.name)

    def move_small(self, values: Iterable[ir.Value], own_file: str) -> None:
        """Put those of these tensors that `move` left in their graph into a file too, for a reader without ONNX."""
        for value in values:
            if not isinstance(tensor := weight(value), ir.ExternalTensor):
                self._refer(value, self._append(tensor.tobytes(), own_file, CACHE_LINE))

    def _refer(self, value: ir.Value, place: _Place) -> None:
        tensor = weight(value)
        shape = ir.Shape(tensor.shape.numpy())
        value.const_value = ir.ExternalTensor(
            *place, tensor.nbytes, tensor.dtype, shape=shape, name=str(value.name), base_dir=self._folder
        )

    def _place(self, tensor: ir.TensorProtocol, own_file: str) -> _Place:
        content, name = (tensor, SHARED) if id(tensor) in self._shared else (tensor.tobytes(), own_file)
        key = xxhash.xxh3_128_digest(content) if isinstance(content, bytes) else id(tensor)
        if key not in self._places:
            self._places[key] = self._append(content, name)
        return self._places[key]

    def _append(self, content: ir.TensorProtocol | bytes, name: str, alignment: int = PAGE) -> _Place:
        path = self._folder / name
        path.touch()
        with path.open("r+b") as file:  # not append mode, in which the kernel refuses to copy from file to file
            file.write(bytes(-file.seek(0, os.SEEK_END) % alignment))
            offset = file.tell()
            if isinstance(content, bytes):
                file.write(content)
            else:
                content.tofile(file)  # type: ignore[attr-defined]
        return name, offset


def _initializers(model: ir.Model) -> list[ir.Value]:
    return [value for graph in model.graphs() for value in graph.initializers.values()]


def save(model: ir.Model, path: Path) -> tuple[str, ...]:
    """Save a graph. Returns its file's name, then those of the weight files that it reads."""
    ir.save(model, path)
    tensors = map(weight, _initializers(model))
    return (path.name, *sorted({str(t.location) for t in tensors if isinstance(t, ir.ExternalTensor)}))
