"""How many bytes of weights each contender's build reads in a step: every matrix, and no table that is only indexed."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from safetensors import safe_open

from qsample.backends import WITH_PROGRAMS, on_cpu
from qsample.backends.narrowing import narrowest
from qsample.bench.backends import target_of
from qsample.bundle import Bundle
from qsample.exporter.editing import inputs, size
from qsample.options import NATIVE, PORTABLE
from qsample.store.sources import find_source

_PARTS = ("weight", "scales", "zeros")  # of a matrix in a chain
_READERS = ("MatMul", "FusedMatMul", "MatMulNBits", "Gemm", "Transpose", "DequantizeLinear", "Cast")


def in_bundle(folder: Path, backend: str | None = None) -> int:
    bundle = Bundle(folder)
    manifest, backend = bundle.manifest, backend or on_cpu(bundle)
    if backend in WITH_PROGRAMS:
        return _in_chains(bundle)
    if backend.startswith("torch"):  # which holds even rounded weights in the bundle's floating-point type
        return in_checkpoint(find_source(manifest.source).folder, 4 if manifest.options.dtype == "float32" else 2)
    preferred = (target_of(backend), backend, PORTABLE, *manifest.options.targets)
    return in_onnx(bundle.graph(next(name for name in preferred if name in manifest.graphs)))


def _in_chains(bundle: Bundle) -> int:
    total = 0
    for chain in ir.load(bundle.graph(NATIVE)).graph:
        given = {name: attribute.value for name, attribute in chain.attributes.items()}
        linears = [step for step in range(given.get("steps", 0)) if given[f"{step}.kind"] == "linear"]
        places = [given.get(f"{step}.{part}") for step in linears for part in _PARTS]
        for step in (step for step in range(given.get("steps", 0)) if given[f"{step}.kind"] == "experts"):
            chosen = range(_experts_a_token(chain, given, step))
            places += [given.get(f"{step}.{part}.{expert}") for expert in chosen for part in _PARTS]
        read = [chain.inputs[place] for place in places if place is not None]
        total += sum(_as_kept(value.const_value.numpy()) for value in read if value and value.const_value)
    return total


def _experts_a_token(chain: ir.Node, given: dict[str, Any], step: int) -> int:
    """As many as the router keeps: that is a stock node before the chain, or else the latest `top` within it."""
    if f"{step}.chosen" in given:
        return size(inputs(chain)[given[f"{step}.chosen"]], 1)
    return next(given[f"{earlier}.kept"] for earlier in reversed(range(step)) if f"{earlier}.kept" in given)


def _as_kept(weights: np.ndarray) -> int:
    """The bytes that the native kernels hold for `weights`."""
    return weights.size * narrowest([weights]).itemsize if weights.dtype == np.float32 else weights.nbytes


def in_gguf(path: Path) -> int:
    import gguf

    sizes = {tensor.name: int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors}
    return sum(sizes.values()) - (sizes["token_embd.weight"] if "output.weight" in sizes else 0)


def in_checkpoint(folder: Path, weight_bytes: int = 4) -> int:
    """The bytes of a checkpoint's matrices once they are loaded, by default as float32."""
    sizes: dict[str, int] = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "np") as file:
            sizes |= {name: math.prod(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    # An untied head is as large as the embedding.
    return weight_bytes * (sum(sizes.values()) - sizes.get("lm_head.weight", 0))


def in_onnx(path: Path) -> int:
    nodes = ir.load(path).graph.all_nodes()
    read = {value for node in nodes if node.op_type in _READERS for value in node.inputs if value is not None}
    return sum(value.const_value.nbytes for value in read if value.const_value is not None)
