"""Sort the tensors of a quantized checkpoint's safetensors files into its layers."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from qsample.errors import QsampleError, first_line
from qsample.exporter.checkpoints.matrix import Matrix
from qsample.exporter.checkpoints.stored import StoredWeights
from qsample.store.checkpoint import Checkpoint

_PLAIN_TYPES = ("F16", "BF16", "F32", "F64")
# What rounds a layer's input or output, or the cache. Leaving it out only makes the model more precise.
OF_ACTIVATIONS = re.compile(
    r"\.((input|output|activation|q|k|v|kv|prob)_(scale|zero_point|global_scale)|input_scale_ub|[kv]_proj\.[kv]_bias)$"
)


class Layer:
    """The tensors of one quantized layer, by the ends of their names. It notes which of them have been read."""

    def __init__(self, readers: dict[str, Callable[[], Tensor]]) -> None:
        self._readers, self.unread = readers, set(readers)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def take(self, name: str, *dtypes: torch.dtype) -> Tensor:
        """A tensor that the layer must have, in one of `dtypes` if any are given."""
        if name not in self:
            raise ValueError(f"it lacks its {name}")
        self.unread.discard(name)
        tensor = self._readers[name]()
        if dtypes and tensor.dtype not in dtypes:
            raise ValueError(f"its {name} is stored as {tensor.dtype}, and not as {' or '.join(map(str, dtypes))}")
        return tensor


class Scheme(NamedTuple):
    name: str
    marks: tuple[str, ...]  # a layer is quantized if it has a tensor whose name ends in one of these
    read: Callable[[Layer], Matrix]
    rounds_activations: bool = False  # even where no tensor says so


def open_files(checkpoint: Checkpoint) -> dict[str, Any]:
    """The open file of each of the checkpoint's tensors."""
    files: dict[str, Any] = {}
    for path in checkpoint.weight_files:
        try:
            file = safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise QsampleError(
                f"cannot load {path}, which is missing, damaged or cut short: {first_line(error)}"
            ) from error
        files |= dict.fromkeys(file.keys(), file)
    return files


def read_layers(checkpoint: Checkpoint, scheme: Scheme) -> StoredWeights:
    files = open_files(checkpoint)
    layers: dict[str, dict[str, Callable[[], Tensor]]] = {
        name.removesuffix(f".{mark}"): {} for name in files for mark in scheme.marks if name.endswith(f".{mark}")
    }
    others: dict[str, Callable[[], Tensor]] = {}
    for name in (name for name in files if not OF_ACTIVATIONS.search(name)):
        read = partial(files[name].get_tensor, name)
        layer = next((name[: dot.start()] for dot in re.finditer(r"\.", name) if name[: dot.start()] in layers), None)
        if layer is None or name == f"{layer}.bias":
            check_plain(checkpoint, name, files[name], f"it has no scale that {scheme.name} would give it")
            others[name] = read
        else:
            layers[layer][name.removeprefix(f"{layer}.")] = read
    matrices = {f"{name}.weight": partial(_read, scheme, name, readers) for name, readers in layers.items()}
    rounds_activations = scheme.rounds_activations or any(map(OF_ACTIVATIONS.search, files))
    return StoredWeights(scheme.name, matrices, others, rounds_activations)


def check_plain(checkpoint: Checkpoint, name: str, file: Any, problem: str) -> None:
    """Refuse a weight that is stored in few bits. transformers would use its raw numbers."""
    dtype = file.get_slice(name).get_dtype()
    if dtype.startswith("F8") or (name.endswith("weight") and dtype not in _PLAIN_TYPES):
        raise QsampleError(
            f"{checkpoint.name} is quantized in a way that qsample cannot tell: "
            f"{name} is stored as {dtype}, and {problem}"
        )


def _read(scheme: Scheme, name: str, readers: dict[str, Callable[[], Tensor]]) -> Matrix:
    layer = Layer(readers)
    try:
        matrix = scheme.read(layer)
        if layer.unread:
            raise ValueError(f"that scheme has no place for its {min(layer.unread)}")
        if len(matrix.groups) != matrix.values.shape[1] or len(matrix.scales) != len(matrix.values):
            raise ValueError("the shapes of its tensors do not agree")
    except (ValueError, RuntimeError, IndexError) as error:  # torch raises the last two over shapes
        raise ValueError(f"{name} is not a sound {scheme.name} layer: {first_line(error)}") from error
    return matrix
