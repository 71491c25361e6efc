"""Write a graph, with its large tensors in files beside it."""

import os
from collections.abc import Container
from pathlib import Path

import onnx_ir as ir

from qsample.exporter.passes.editing import weight

INLINE_BYTES = 1 << 17  # smaller tensors stay in the graph's own file
PAGE = 1 << 12  # weights start on page boundaries, so that a runtime can map them


def move_weights(model: ir.Model, path: Path, skip: Container[str] = ()) -> None:
    """Stream the large tensors that are not yet in `path`'s folder to `path`, one at a time."""
    for name, value in [item for graph in model.graphs() for item in graph.initializers.items()]:
        tensor = weight(value)
        external = isinstance(tensor, ir.ExternalTensor)
        if name in skip or (external and Path(tensor.base_dir) == path.parent):  # type: ignore[attr-defined]
            continue
        if tensor.nbytes < INLINE_BYTES:
            if external:
                value.const_value = ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=name)
            continue
        path.touch()
        with path.open("r+b") as file:  # not append mode, in which the kernel refuses to copy from file to file
            file.write(bytes(-file.seek(0, os.SEEK_END) % PAGE))
            offset = file.tell()
            tensor.tofile(file)  # type: ignore[attr-defined]
        shape = ir.Shape(tensor.shape.numpy())
        value.const_value = ir.ExternalTensor(
            path.name, offset, tensor.nbytes, tensor.dtype, shape=shape, name=name, base_dir=path.parent
        )


def save(model: ir.Model, path: Path) -> tuple[str, ...]:
    """Returns the graph's file name, then those of the weight files that it reads."""
    ir.save(model, path)
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    return (path.name, *sorted({str(t.location) for t in tensors if isinstance(t, ir.ExternalTensor)}))
