"""Dequantize a checkpoint by other code than the export's, so that a fault in one of its readers fails `verify`.

GGUF goes through its makers' package. The rest is plain numpy, which favours being obvious over being fast.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch

from qsample.exporter.checkpoints.layers import open_files
from qsample.exporter.checkpoints.matrix import Matrix
from qsample.exporter.checkpoints.schemes import open_weights
from qsample.exporter.checkpoints.stored import StoredWeights
from qsample.store.checkpoint import Checkpoint
from qsample.store.gguf.header import Header

Get = Callable[[str], Any]  # a layer's tensor as an array, by the end of its name, or None if it has no such tensor
Settings = dict[str, Any]


def dequantized(checkpoint: Checkpoint) -> StoredWeights | None:
    """The weights of a GGUF file or a quantized checkpoint. The export's reader only lists them, or refuses them."""
    if (listed := open_weights(checkpoint)) is None:
        return None
    if checkpoint.gguf is not None:
        read = _from_gguf(checkpoint.gguf)
        return replace(
            listed, matrices={}, others={name: partial(read, name) for name in (*listed.matrices, *listed.others)}
        )
    files, settings = open_files(checkpoint), checkpoint.quantization

    def get(layer: str, end: str) -> np.ndarray | None:
        if (name := f"{layer}.{end}") not in files:
            return None
        tensor = files[name].get_tensor(name)
        if end == "weight" and f"{name}.absmax" in files:  # bitsandbytes may store its bytes as any type
            return tensor.view(torch.uint8).numpy()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()

    def matrix(name: str) -> Matrix:
        listed.matrices[name]()  # which refuses a damaged layer by name
        weights = _METHODS[settings["quant_method"]](partial(get, name.removesuffix(".weight")), settings)
        return Matrix.of_floats(listed.scheme, torch.from_numpy(weights.astype(np.float32)))

    return replace(listed, matrices={name: partial(matrix, name) for name in listed.matrices})


def _from_gguf(header: Header) -> Callable[[str], torch.Tensor]:
    """What reads a tensor by transformers' name for it."""
    import gguf

    stored = {tensor.name: tensor for path in header.paths for tensor in gguf.GGUFReader(path).tensors}
    family = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == header.architecture)
    names = gguf.get_tensor_name_map(family, header.metadata[f"{header.architecture}.block_count"])

    def read(name: str) -> torch.Tensor:
        expert = re.fullmatch(r"model\.(layers\.\d+)\.(\w+)\.experts\.(\d+)\.(.+)", name)
        if expert and expert[2] == "mlp":
            name = f"model.{expert[1]}.mlp.experts.{expert[4]}"
        elif expert:
            name = f"{expert[1]}.feed_forward.experts.{expert[4]}"
        tensor = stored[names.get_name(name, (".weight", ".bias")) or name]
        weights = gguf.dequantize(tensor.data[int(expert[3])] if expert else tensor.data, tensor.tensor_type)
        if family == gguf.MODEL_ARCH.LLAMA and re.search(r"[qk]_proj", name):
            heads = header.metadata["llama.attention.head_count"]
            size = stored["blk.0.attn_q.weight"].shape[1] // heads
            by_head = weights.reshape(-1, int(size), *weights.shape[1:])
            weights = np.concatenate([by_head[:, 0::2], by_head[:, 1::2]], 1).reshape(weights.shape)
        is_gemmas_norm = header.architecture.startswith("gemma") and "norm" in name
        return torch.from_numpy(weights - np.float32(is_gemmas_norm))

    return read


def _fields(words: np.ndarray, bits: int) -> np.ndarray:
    """Read each row as one stream of bits, lowest first, and cut that into fields."""
    stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=1, bitorder="little")
    fields = stream[:, : stream.shape[1] // bits * bits].reshape(len(words), -1, bits)
    return np.packbits(fields, axis=2, bitorder="little")[..., 0].astype(np.int16)


def _fp4(pairs: np.ndarray) -> np.ndarray:
    return _fields(pairs, 4).astype(np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def _spread(grid: np.ndarray, shape: tuple[int, ...], blocks: Any = ()) -> np.ndarray:
    """Repeat scales or zero points until there is one for each weight. `blocks` are the sizes that the config names."""
    if grid.dtype == np.uint8:
        grid = grid.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    grid = grid.reshape(len(grid) if grid.ndim else 1, -1)
    for axis, (length, count) in enumerate(zip(shape, grid.shape, strict=True)):
        fitting = [size for size in blocks if size and (count - 1) * size < length <= count * size]
        grid = grid.repeat(min(fitting, default=length // count), axis)
    return grid[: shape[0], : shape[1]]


def _gptq(get: Get, settings: Settings) -> np.ndarray:
    scales, words = get("scales"), get("qzeros")
    bits = 32 * words.shape[1] // scales.shape[1]
    values, zeros = _fields(get("qweight").T, bits), _fields(words, bits)
    if (settings.get("checkpoint_format") or settings.get("format")) != "gptq_v2":
        carry = np.zeros(len(zeros), np.int16)
        for column in range(zeros.shape[1]):
            total = zeros[:, column] + 1 + (carry if bits != 3 and column * bits % 32 else 0)
            carry, zeros[:, column] = np.divmod(total, 2**bits)
    if (groups := get("g_idx")) is None:
        sizes = [settings.get("group_size")]
        return (values - _spread(zeros.T, values.shape, sizes)) * _spread(scales.T, values.shape, sizes)
    return (values - zeros[groups].T) * scales[groups].T


def _awq(get: Get, settings: Settings) -> np.ndarray:
    def unpacked(words: np.ndarray) -> np.ndarray:
        shifts = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.int32)
        return (words[..., None] >> shifts & 15).reshape(len(words), -1).T

    values, sizes = unpacked(get("qweight")), [settings.get("group_size")]
    zeros, scales = (_spread(each, values.shape, sizes) for each in (unpacked(get("qzeros")), get("scales").T))
    return (values - zeros) * scales


def _fp8(get: Get, settings: Settings) -> np.ndarray:
    values, scales = get("weight"), get("weight_scale_inv")
    scales = get("weight_scale") if scales is None else scales
    return values * _spread(scales, values.shape, settings.get("weight_block_size") or [128])


def _compressed_tensors(get: Get, settings: Settings) -> np.ndarray:
    stated = [group.get("weights") or {} for group in settings["config_groups"].values()]
    sizes = [size for each in stated for size in each.get("block_structure") or [each.get("group_size")]]
    values, packed, scales, zeros = map(get, ("weight", "weight_packed", "weight_scale", "weight_zero_point"))
    if packed is not None and packed.dtype == np.uint8:
        values = _fp4(packed)
    elif packed is not None:
        rows, columns = get("weight_shape")
        bits = 32 * packed.shape[1] // columns
        values = _fields(packed, bits)[:, :columns] - 2 ** (bits - 1)
        if zeros is not None and zeros.dtype == np.int32:
            zeros = _fields(zeros.T, bits).T[:rows] - 2 ** (bits - 1)
    zeros = np.zeros(scales.shape, np.float32) if zeros is None else zeros.astype(np.float32)
    if (overall := get("weight_global_scale")) is not None:
        scales = scales / overall
    if (groups := get("weight_g_idx")) is not None and groups.min() >= 0:
        return (values - zeros[:, groups]) * scales[:, groups]
    return (values - _spread(zeros, values.shape, sizes)) * _spread(scales, values.shape, sizes)


def _modelopt(get: Get, settings: Settings) -> np.ndarray:
    values, scales, overall, by_column = map(get, ("weight", "weight_scale", "weight_scale_2", "pre_quant_scale"))
    if overall is not None:
        values, scales = _fp4(values), scales * overall
    elif values.dtype == np.uint8:
        low, high = (values << 4).view(np.int8) >> 4, values.view(np.int8) >> 4
        values = np.stack([low, high], 1).reshape(-1, values.shape[1])
        scales = scales.reshape(len(values), -1)
    weights = values * _spread(scales, values.shape, [128] * (scales.ndim == 4))
    return weights if by_column is None else weights * by_column


def _bitsandbytes(get: Get, settings: Settings) -> np.ndarray:
    if (largest := get("SCB")) is not None:
        return get("weight") * (largest[:, None] / 127)
    notes = (get(f"weight.quant_state.bitsandbytes__{kind}") for kind in ("nf4", "fp4"))
    state, scales = json.loads(next(note for note in notes if note is not None).tobytes()), get("weight.absmax")
    if "nested_blocksize" in state:
        outer = get("weight.nested_absmax")[np.arange(len(scales)) // state["nested_blocksize"]]
        scales = get("weight.nested_quant_map")[scales] * outer + state["nested_offset"]
    places = np.arange(np.prod(state["shape"]))
    codes = get("weight").ravel()[places // 2] >> np.where(places % 2, 0, 4) & 15
    return (get("weight.quant_map")[codes] * scales[places // state["blocksize"]]).reshape(state["shape"])


_METHODS: dict[str, Callable[[Get, Settings], np.ndarray]] = {
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
}
